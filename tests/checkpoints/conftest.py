import shutil
from pathlib import Path

import pytest
import torch

from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.cli.main import main
from tests.checkpoints.runs import FIXTURE, tiny_llama


@pytest.fixture
def run(tmp_path):
    """A copy of the real two-rank run, for a test to change."""
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "releases" / "out"


@pytest.fixture
def arguments(run, out):
    return ["convert", "--ckpt_path", run, "--out_dir", out, "--tokenizer_path", run / "tokenizer"]


@pytest.fixture
def convert(cli, arguments):
    """Converts `run` into `out`. The checks that run the model take a second, so are opt-in."""

    def call(*more, verify="load", status=0):
        return cli(*arguments, "--verify", verify, "--json", *more, status=status)

    return call


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """The fixture, converted with every default."""
    out, run = tmp_path_factory.mktemp("export") / "out", FIXTURE / "run"
    flags = [f"--ckpt-path={run}", f"--out-dir={out}", f"--tokenizer-path={run / 'tokenizer'}"]
    assert main(["convert", *flags]) == 0
    return out


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Works beside the config of a tiny Llama. Saves new weights for it, and returns them."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    tiny_llama().config.save_pretrained("config")

    def call(folder="run/step-1", layout=lambda state: {"model": state}):
        state = tiny_llama().state_dict()
        save_alone(layout(state), Path(folder))
        return state

    return call


@pytest.fixture
def convert_llama(cli, save):
    """Converts what `save` wrote into `out`."""

    def call(*more, path="run", verify="load", status=0):
        flags = ["--ckpt-path", path, "--hf-config", "config", "--out", "out", "--verify", verify]
        return cli("convert", *flags, "--json", *more, status=status)

    return call
