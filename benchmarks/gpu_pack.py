"""Pack what `benchmarks.gpu` needs beyond torch and transformers, for a machine with no network.

python -m benchmarks.gpu_pack                           # for Python 3.12 on x86-64 Linux
python -m benchmarks.gpu_pack --python 3.11
python -m benchmarks.gpu_pack --without pyarrow pillow  # the machine has these
"""

import argparse
import io
import lzma
import re
import struct
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[1]
PACK = ROOT / ".gpu-pack"
_BOTH = ["chardet", "cyclopts", "pyarrow", "pydantic", "rich", "threadpoolctl", "xxhash"]
TEXT = [*_BOTH, "ftfy"]
MEDIA = [*_BOTH, "av", "pillow", "simplejpeg"]
LATENTS = [*MEDIA, "diffusers"]
GPU = ["fla-core"]  # every step runs without it

_WITH_TRANSFORMERS = [
    *("filelock", "hf-xet", "huggingface-hub", "numpy", "packaging", "pygments", "pyyaml"),
    *("regex", "safetensors"),
]
_PLATFORMS = [f"manylinux{name}_x86_64" for name in ("_2_28", "_2_27", "_2_17", "2014")]
# More than half of pyarrow: its network clients, C++ headers and tests.
_UNUSED = re.compile(r"pyarrow/((include|src|tests)/|(lib\w+)?_(flight|s3|gcs|azure)(fs)?\.)")
_XZ = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6}]


def requirements(names):
    """With the ranges of pyproject.toml."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    stated = {one.name: one for lines in lists for one in map(Requirement, lines)}
    return [stated[name] for name in names]


def supply(needs, pack, site):
    """Unpacks into `site` what this Python lacks or has in the wrong version.

    Gives the requirements that the pack cannot meet either.
    """
    tags, archives = set(sys_tags()), {}
    for path in pack.glob("*.whl.xz"):
        name, version, _, built_for = parse_wheel_filename(path.stem)
        if not tags.isdisjoint(built_for):
            archives[name] = version, path
    lacking, seen, waiting = [], set(), set(needs)
    while waiting:
        seen.add(need := waiting.pop())
        own = _find(need.name, sys.path)
        if own and need.specifier.contains(own.version, prereleases=True):
            continue
        version, path = archives.get(canonicalize_name(need.name), (None, None))
        if not path or version not in need.specifier:
            lacking.append(f"{need.name}{need.specifier}")
            continue
        if not _find(need.name, [site]):
            zipfile.ZipFile(io.BytesIO(lzma.decompress(path.read_bytes()))).extractall(site)
        for further in set(map(Requirement, _find(need.name, [site]).requires or [])) - seen:
            if not further.marker or further.marker.evaluate({"extra": ""}):
                waiting.add(further)
    return sorted(lacking)


def _find(name, folders):
    # Not `distributions(name=...)`, whose cache can miss what was unpacked a moment ago.
    stem = canonicalize_name(name)
    for path in (path for folder in folders for path in Path(folder).glob("*.*-info")):
        if canonicalize_name(path.stem.partition("-")[0]) == stem:
            return metadata.Distribution.at(path)
    return None


def repack(wheel, pack):
    """The wheel's files, uncompressed, in one xz stream, which is smaller than its own deflate."""
    archive = pack / f"{wheel.name}.xz"
    if not archive.exists():
        stored = io.BytesIO()
        with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(stored, "w") as target:
            for name in source.namelist():
                if not _UNUSED.match(name):
                    target.writestr(name, _without_symbols(source.read(name)))
        partial = archive.with_suffix(".partial")
        partial.write_bytes(lzma.compress(stored.getbuffer(), filters=_XZ))
        partial.replace(archive)
    return archive


def _without_symbols(content):
    """Zeroes the sections of a library that only a debugger reads.

    Nothing moves. `strip` does move things, which can break a library that auditwheel has patched.
    """
    if not content.startswith(b"\x7fELF\x02\x01"):  # 64 bits, little-endian
        return content
    table, entry_size, count, names = struct.unpack_from("<Q10xHHH", content, 0x28)
    library = bytearray(content)
    for number in range(count):
        entry = table + number * entry_size
        kind, flags, start, size = struct.unpack_from("<4xIQ8xQQ", content, entry)
        is_loaded, has_bytes = flags & 2, kind != 8  # SHF_ALLOC, SHT_NOBITS
        if has_bytes and not is_loaded and number != names:
            library[start : start + size] = bytes(size)
    return library


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="the GPU machine's version; default: 3.12")
    parser.add_argument("--without", nargs="*", default=[], help="packages to leave out")
    parser.add_argument("--pack", type=Path, default=PACK, help=f"default: {PACK.name}")
    options = parser.parse_args()
    left_out = {*_WITH_TRANSFORMERS, *map(canonicalize_name, options.without)}
    wanted = requirements(sorted({*TEXT, *LATENTS, *GPU, "pytest"} - left_out))
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        command += ["--constraint", ROOT / "constraints.txt", "--python-version", options.python]
        command += [*(f"--platform={name}" for name in _PLATFORMS), "--dest", scratch]
        if status := subprocess.run([*command, *map(str, wanted)]).returncode:
            sys.exit(status)
        wheels = sorted(Path(scratch).glob("*.whl"))
        wheels = [path for path in wheels if parse_wheel_filename(path.name)[0] not in left_out]
        print(f"Compressing {len(wheels)} packages. This takes a few minutes.", flush=True)
        options.pack.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(2) as pool:
            archives = set(pool.map(lambda wheel: repack(wheel, options.pack), wheels))
    for stale in set(options.pack.glob("*.whl.*")) - archives:
        stale.unlink()
    size = sum(path.stat().st_size for path in archives)
    print(f"{options.pack}: {size / 2**20:.1f} MiB, for Python {options.python} on x86-64 Linux")


if __name__ == "__main__":
    main()
