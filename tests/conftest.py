import functools
import gc
import json
import os
import signal
from contextlib import suppress
from dataclasses import dataclass

import pytest

from tensorkiln.cli.main import main

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# A shell starts a background job with SIGINT ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # fewer collections, which saves a tenth of each import
with suppress(ImportError):  # the gpu tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, which spares each test the import of torch."""

    def run(*arguments, status=0):
        capsys.readouterr()
        outcome = Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch, transformers and Dagster


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny random text encoder. Copy it before changing it."""
    from tests import tiny

    return functools.cache(
        lambda family="llama", seed=0: tiny.make_model(
            tmp_path_factory.mktemp(family), family, seed
        )
    )


@pytest.fixture
def embed(cli, tiny_model, tmp_path):
    """Writes these prompts to `prompts.jsonl` and runs `embed --json` into `cache`."""
    from tests import tiny

    def run(prompts, *flags, model=None, status=0):
        path = tmp_path / "prompts.jsonl"
        if prompts is not None:
            tiny.write_prompts(path, prompts)
        paths = ["--model", model or tiny_model(), "--prompts", path, "--out", tmp_path / "cache"]
        exact = [] if "--compute-dtype" in flags else ["--compute-dtype", "float32"]
        return cli("embed", *paths, "--json", *exact, *flags, status=status)

    return run


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from tests.buckets.servers import minio_server

    with minio_server(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(minio, tmp_path, monkeypatch):
    """The URL of an empty prefix on a real MinIO."""
    from tests.buckets.servers import variables

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (variables(minio) | {"XDG_CACHE_HOME": str(tmp_path / "xdg")}).items():
        monkeypatch.setenv(name, value)
    return f"s3://kiln/{tmp_path.name}"


def pytest_addoption(parser):
    parser.addoption(
        "--require-system-programs",
        action="store_true",
        help="fail a test that would skip for want of a system program",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.config.getoption("--require-system-programs")
    if required and report.skipped and "system program missing" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
