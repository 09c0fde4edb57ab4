"""The package as users get it: outside the checkout, whole or as the reader alone."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.tiny import PROMPTS

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that building leaves nothing in this one."""
    copy = tmp_path_factory.mktemp("install") / "repository"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "demo", "tests")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=unwanted)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        run(*git, *arguments)
    return copy


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", repository.parent, repository)
    return next(repository.parent.glob("*.whl"))


def install(folder, source):
    """A new environment with only tensorkiln in it. Gives its interpreter and site-packages."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    return python, next(folder.glob("lib/*/site-packages"))


def lend(site, names):
    """Link these distributions, and those they need, from the tests' own environment."""
    for name in names:
        distribution = metadata.distribution(name)
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        new = [top for top in tops if not (site / top).exists()]
        for top in new:
            (site / top).symlink_to(distribution.locate_file(top))
        needs = map(Requirement, distribution.requires or [] if new else [])
        lend(
            site,
            [one.name for one in needs if not one.marker or one.marker.evaluate({"extra": ""})],
        )


def files(site):
    return {
        path.relative_to(site) for path in site.glob("tensorkiln/**/*") if path.suffix != ".pyc"
    }


@pytest.mark.hub
def test_the_demo_from_a_wheel_and_the_same_files_from_git(wheel, repository, tmp_path):
    from tests.platform.test_ui import serving

    python, site = install(tmp_path / "wheel", wheel)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"tensorkiln"}
    assert files(site) == files(install(tmp_path / "git", f"git+file://{repository}")[1])
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import tensorkiln.assets as it; print(it.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))

    program, demo = python.with_name("tensorkiln"), tmp_path / "demo"
    run(program, "init", "--demo", demo, cwd=tmp_path)
    assert {one.name for one in demo.glob("examples/*")} == {
        one.name for one in ROOT.glob("examples/*.py")
    }
    first = json.loads(run(program, "backfill", "--json", cwd=demo))["pipelines"]
    assert set(first) == {"photos", "prompts", "digits", "media", "probes", "release"}
    assert first["prompts"]["counts"]["encoded"] == 23
    assert json.loads(run(program, "status", "--json", cwd=demo))["fresh"]

    settings = demo / "tensorkiln.yaml"
    settings.write_text(settings.read_text() + "\nsensors: {running: false}\n")
    with serving(demo, tmp_path, python) as address:
        query = f"{address}/graphql?query={{assetNodes{{groupName}}}}"
        with urllib.request.urlopen(query) as reply:
            assert {node["groupName"] for node in json.load(reply)["data"]["assetNodes"]} == set(
                first
            )


def test_the_reader_alone_as_the_readme_installs_it(wheel, embed, tmp_path):
    embed(PROMPTS)
    python, site = install(tmp_path / "reader", wheel)
    documented = re.search(
        r"pip install --no-deps .*\npip install (.*)", (ROOT / "README.md").read_text()
    )
    lend(site, ["torch", *documented[1].split()])
    program = f"""
from importlib.util import find_spec
import torch
from tensorkiln import Cache, ProbeDataset, Recorder

assert not any(map(find_spec, ["dagster", "transformers", "pydantic", "cyclopts", "safetensors"]))
model = torch.nn.Linear(2, 2)
with Recorder("snapshots", dict(all=model)).prompt(0):
    model(torch.ones(2))
assert Recorder("snapshots", dict(all=model)).done() == set([0])
probes = ProbeDataset({str(ROOT / "tests/fixtures/probes/expected")!r})
print(Cache("cache").batch(["fox", "owl"])[0].shape[-1], len(probes.inventory), len(probes[0]) > 0)
"""
    assert run(python, "-c", program, cwd=tmp_path).split() == ["32", "6", "True"]
    command = [python.with_name("tensorkiln"), "cache", "info", tmp_path / "cache"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: This command needs the Python package cyclopts")
