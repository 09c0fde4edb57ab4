import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import xxhash
from packaging.requirements import Requirement

from benchmarks.gpu_pack import repack, supply

ABSENT = ["boto3", "botocore", "dagster", "dagster_pipes", "hypothesis", "playwright"]


def rehearse_the_tests(folder, absent):
    blocking = f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n"
    (folder / "sitecustomize.py").write_text(blocking)
    bare = {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "tests", "--device", "cpu", "--pack", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | bare | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def description(name, version, *requires):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {one}" for one in requires)]
    return f"{name}-{version}.dist-info/METADATA", "\n".join(lines)


@pytest.fixture
def pack(tmp_path):
    """Adds a made-up wheel to the pack in `tmp_path`."""

    def add(name, version, *requires, tag="py3-none-any", files=None):
        with zipfile.ZipFile(wheel := tmp_path / f"{name}-{version}-{tag}.whl", "w") as archive:
            archive.writestr(*description(name, version, *requires))
            for path, content in (files or {f"{name}.py": ""}).items():
                archive.writestr(path, content)
        repack(wheel, tmp_path)

    return add


def supplied(folder, *needs):
    lacking = supply(map(Requirement, needs), folder, folder / "site")
    return sorted(path.stem for path in folder.glob("site/*.py")), lacking


def test_the_gpu_tests_collect_on_a_bare_machine(tmp_path):
    answer = rehearse_the_tests(tmp_path, ABSENT)
    assert answer.returncode == 0, answer.stdout + answer.stderr
    assert all("no CUDA device" in part for part in answer.stdout.split("== media tests"))


def test_the_text_tests_run_without_the_media_packages(tmp_path):
    path, content = description("av", "1.0")
    (tmp_path / path).parent.mkdir()
    (tmp_path / path).write_text(content)
    answer = rehearse_the_tests(tmp_path, [*ABSENT, "av", "diffusers", "simplejpeg"])
    text, media = answer.stdout.split("== media tests")
    assert "no CUDA device" in text
    assert "This needs av>=" in media
    assert "make gpu-pack" in media
    assert (answer.returncode, answer.stderr.strip()) == (1, "failed: media tests, latent tests")


def test_only_what_the_machine_lacks_is_unpacked(pack, tmp_path):
    pack("hen", "1.0", "egg>=2", "pytest", "owl; extra == 'night'")
    pack("egg", "2.0", "hen")
    pack("owl", "1.0")
    pack("pytest", "999.0")
    assert supplied(tmp_path, "hen") == (["egg", "hen"], [])
    assert supplied(tmp_path, "pytest>=999") == (["egg", "hen", "pytest"], [])


def test_a_package_for_another_python_or_of_another_version_is_named(pack, tmp_path):
    pack("hen", "1.0", "egg>=2", "owl")
    pack("egg", "1.0")
    pack("owl", "1.0", tag="cp27-cp27mu-manylinux1_x86_64")
    assert supplied(tmp_path, "hen") == (["hen"], ["egg>=2", "owl"])
    assert supplied(tmp_path, "hen") == (["hen"], ["egg>=2", "owl"])


@pytest.mark.skipif(sys.platform != "linux", reason="the pack is for Linux")
def test_a_packed_library_loses_bytes_and_still_works(pack, tmp_path):
    [library] = Path(xxhash.__file__).parent.glob("_xxhash*.so")
    pack("hen", "1.0", files={library.name: library.read_bytes()})
    assert supplied(tmp_path, "hen") == ([], [])
    assert (tmp_path / "site" / library.name).read_bytes() != library.read_bytes()
    code = "import _xxhash; print(_xxhash.xxh64(b'fox').hexdigest())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site")
    assert printed.decode().strip() == xxhash.xxh64(b"fox").hexdigest()
