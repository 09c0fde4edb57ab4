import functools
from pathlib import Path

import pytest

from tests.training.pipelines import save_whole
from tests.vision.helpers import picture


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """Gives a family's pipeline and its folder."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return save_whole(name, folder), folder

    return save


def add(name, caption=None, seed=0, size=(64, 64)):
    (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
    picture(*size, seed).save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption)


@pytest.fixture
def prepare(cli, whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, name="sd", status=0, json=True):
        usual = {"--pipeline": whole(name)[1], "--data": "photos", "--out": "set"}
        usual |= {"--resolution": 64, "--compute-dtype": "float32", "--device": "cpu"}
        rest = [part for pair in usual.items() if pair[0] not in flags for part in pair]
        return cli("prepare", *rest, *flags, *["--json"] * json, status=status)

    return run
