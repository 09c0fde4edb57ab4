import functools
from pathlib import Path

import pytest

from tests.latents import vaes
from tests.vision.helpers import picture


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    return functools.cache(lambda name: vaes.save_pipeline(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def latents(cli, pipeline, tmp_path, monkeypatch):
    """Runs the command on `photos`, which starts with one picture of a bucket's size."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    picture(64, 64).save("photos/a.png")

    def run(*flags, model="flux", status=0, json=True):
        usual = {"--model": pipeline(model) if model in vaes.FAMILIES else model, "--out": "cache"}
        usual |= {"--media": "photos", "--resolution": 64, "--device": "cpu"}
        usual |= {"--compute-dtype": "float32", "--store-dtype": "float32"}
        rest = [part for pair in usual.items() if pair[0] not in flags for part in pair]
        return cli("embed-latents", *rest, *flags, *["--json"] * json, status=status)

    return run
