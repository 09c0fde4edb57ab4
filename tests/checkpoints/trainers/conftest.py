import shutil
from pathlib import Path

import pytest

from tests.checkpoints.trainers.helpers import FIXTURES


@pytest.fixture
def release(cli, tmp_path, monkeypatch):
    """Converts `run` into `out`, with `config` where there is one."""
    monkeypatch.chdir(tmp_path)

    def call(*more, status=0):
        config = ["--hf-config", "config"] if Path("config").exists() else []
        flags = ["--ckpt-path", "run", *config, "--out", "out", "--json"]
        return cli("convert", *flags, *more, status=status)

    return call


@pytest.fixture
def saved_by(release):
    """Copies what a real trainer wrote into the working folder."""
    return lambda name: shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)
