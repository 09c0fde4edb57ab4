import glob
import os
import tempfile
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.sources import find_files


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@contextmanager
def forbidden(path, mode=0):
    """`path` is relative. Root ignores permissions, so it becomes an ordinary user for a while."""
    Path().chmod(0o755)
    Path(path).chmod(mode)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        Path(path).chmod(0o755)


def found(*paths):
    files = find_files([Path(path) for path in paths], [".csv", ".csv.gz"]).files
    return [(str(file.path), file.relative and str(file.relative)) for file in files]


def test_a_folder_is_searched_recursively_in_order():
    touch("d/b.CSV", "d/a/z.csv.gz", "d/c.csv", "d/image.png")
    assert found("d") == [
        ("d/a/z.csv.gz", "a/z.csv.gz"),
        ("d/b.CSV", "b.CSV"),
        ("d/c.csv", "c.csv"),
    ]


@pytest.mark.parametrize("path", ["d", "d/*", "d/**", "d/**/*", "d/**/*.csv"])
def test_hidden_editor_and_partial_files_are_ignored(path):
    touch("d/a.csv", "d/.a.csv", "d/._a.csv", "d/~$a.csv", "d/a.csv~", "d/#a.csv#")
    touch("d/b.csv.part", "d/b.csv.crdownload", "d/.ipynb_checkpoints/a.csv", "d/__MACOSX/._a.csv")
    touch("d/@eaDir/a.csv", "d/#recycle/a.csv", "d/$RECYCLE.BIN/a.csv", "d/lost+found/a.csv")
    assert [name for name, _ in found(path)] == ["d/a.csv"]


def test_a_file_named_directly_is_taken_whatever_its_name():
    touch(".notes", "a[1].csv", "a1.csv")
    assert found(".notes", "a[1].csv") == [(".notes", None), ("a[1].csv", None)]


def test_a_glob_gives_files_as_if_named_and_folders_as_if_given():
    touch("runs [old]/b.csv", "runs [old]/a.csv", "runs [old]/sub/c.csv")
    assert found("runs [old]/*.csv") == [("runs [old]/a.csv", None), ("runs [old]/b.csv", None)]
    assert found("runs [old]/s*") == [("runs [old]/sub/c.csv", "c.csv")]
    assert found("runs [old]/**")[-1] == ("runs [old]/sub/c.csv", None)
    assert found("**/sub") == [("runs [old]/sub/c.csv", "c.csv")]


def test_a_file_reached_twice_counts_once(tmp_path):
    touch("d/a.csv")
    Path("alias").symlink_to("d")
    assert found("d", "d/a.csv", "d/../d/*.csv", tmp_path / "d", "alias") == [("d/a.csv", "a.csv")]


def test_links_are_followed_but_not_in_circles():
    touch("blob", "d/a.csv")
    Path("d/b.csv").symlink_to("../blob")
    Path("d/c.csv").symlink_to("../blob")
    Path("d/up").symlink_to(".")
    assert [below for _, below in found("d")] == ["a.csv", "b.csv", "c.csv"]


@pytest.mark.parametrize("path", ["d", "d/**/*.csv", "d/**/**/a.csv"])
def test_a_tangle_of_links_gives_each_file_once(path):
    folders = [f"d/{number}" for number in range(14)]
    touch(*(f"{folder}/a.csv" for folder in folders))
    for folder, other in product(folders, folders):
        Path(folder, f"to-{other[2:]}").symlink_to(f"../../{other}")
    real = [os.path.relpath(os.path.realpath(name)) for name, _ in found(path)]
    assert sorted(real) == sorted(f"{folder}/a.csv" for folder in folders)


@pytest.mark.parametrize(
    ("link", "path"),
    [("d/b.csv", path) for path in ("d", "d/*.csv", "d/b.csv", "*/b.csv")]
    + [("d/shots.v2", path) for path in ("d", "d/*", "d/**/*.csv", "d/*/*.csv", "d/shots.v2")]
    + [("d/more", path) for path in ("d/more/*.csv", "d/more/a.csv", "*/more/a.csv")],
)
@pytest.mark.parametrize("circular", [False, True])
def test_a_broken_link_is_not_passed_over(link, path, circular):
    touch("d/a.csv")
    Path(link).symlink_to(Path(link).name if circular else "unmounted")
    with pytest.raises(InputError, match=f"{link}: this link to .* cannot be followed"):
        found(path)
    listing = find_files([Path(path)], [".csv"], skip=True)
    assert (list(listing.unreachable), listing.others) == ([link], [])


def test_a_broken_link_that_can_hold_no_input_is_no_error():
    touch("d/a.csv")
    Path("d/a.jpg").symlink_to("not-fetched")
    assert found("d") == [("d/a.csv", "a.csv")]
    Path("d/more").symlink_to("unmounted")
    assert found("d/*.csv") == [("d/a.csv", None)]


@pytest.mark.parametrize("path", ["d", "d/*", "d/*/*.csv", "d/**/b.csv", "d/*/b.csv", "d/x/b.csv"])
@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_a_folder_that_cannot_be_read_is_not_taken_as_empty(path, mode):
    touch("d/a/b.csv", "d/x/b.csv")
    with forbidden("d/x", mode):
        with pytest.raises(InputError, match=r"d/x.*: Permission denied"):
            found(path)
        (location,) = find_files([Path(path)], [".csv"], skip=True).unreachable
    assert location in ("d/x", "d/x/b.csv")


_NAMES = st.sampled_from(["a", "b", "ab", "a.b"])


@given(
    files=st.lists(st.lists(_NAMES, min_size=1, max_size=3), min_size=1, max_size=6),
    folders=st.lists(st.sampled_from(["*", "**", "a", "a*", "?", "[ab]"]), max_size=3),
    name=st.sampled_from(["*.csv", "a.csv", "?.csv", "[!a]*.csv"]),
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
def test_a_glob_matches_what_the_standard_library_does(files, folders, name):
    root = tempfile.mkdtemp(dir=".")
    touch(*(f"{Path(root, *parts)}.csv" for parts in files))
    pattern = Path(root, *folders, name)
    if expected := sorted(set(map(Path, glob.glob(str(pattern), recursive=True)))):
        assert [Path(name) for name, _ in found(pattern)] == expected
    else:
        with pytest.raises(InputError, match=r"matches no file|no such file"):
            found(pattern)


def test_every_path_that_matches_nothing_is_named():
    touch("a.csv", "d/image.png")
    os.mkfifo("pipe")
    with pytest.raises(InputError) as error:
        found("a.csv", "typo.csv", "d", "d/*.csv", "pipe")
    for words in (
        "typo.csv: no such",
        "d: this folder",
        "d/*.csv: this pattern",
        "pipe: this is a",
    ):
        assert words in str(error.value)


@pytest.mark.parametrize("path", ["d", "d/cache", "d/**/*.json"])
def test_a_caches_own_files_are_no_input_but_those_beside_them_are(path):
    touch("d/cache/.kiln/head.json", "d/cache/index.json", "d/cache/a.json", "d/cache/b/index.json")
    files = find_files([Path(path)], [".json"]).files
    assert [file.location for file in files] == ["d/cache/a.json", "d/cache/b/index.json"]


def test_a_kiln_folder_hides_only_what_was_published_beside_it():
    touch("d/.kiln/lock", "d/index.json", "d/manifest.json", "d/report/a.json")
    assert len(find_files([Path("d")], [".json"]).files) == 3
    touch("d/.kiln/records/a.json")
    assert [file.location for file in find_files([Path("d")], [".json"]).files] == ["d/index.json"]


def test_a_link_to_an_unmounted_archive_may_be_a_folder():
    touch("d/a.json")
    Path("d/shard.tar").symlink_to("/unmounted/shard.tar")
    with pytest.raises(InputError, match=r"shard\.tar: this link"):
        find_files([Path("d")], [".json"])
