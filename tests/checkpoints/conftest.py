import shutil

import pytest

from tensorkiln.cli.main import main
from tests.checkpoints.runs import FIXTURE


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
