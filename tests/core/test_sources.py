import os
from pathlib import Path

import pytest

from tensorkiln.core.errors import InputError
from tensorkiln.core.sources import find_files


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def found(*paths):
    files = find_files([Path(path) for path in paths], [".csv", ".csv.gz"])
    return [(str(file.path), file.relative and str(file.relative)) for file in files]


def test_a_folder_is_searched_recursively_in_order():
    touch("d/b.CSV", "d/a/z.csv.gz", "d/c.csv", "d/image.png")
    assert found("d") == [
        ("d/a/z.csv.gz", "a/z.csv.gz"),
        ("d/b.CSV", "b.CSV"),
        ("d/c.csv", "c.csv"),
    ]


@pytest.mark.parametrize("path", ["d", "d/*", "d/**/*"])
def test_hidden_editor_and_partial_files_are_ignored(path):
    touch("d/a.csv", "d/.a.csv", "d/._a.csv", "d/~$a.csv", "d/a.csv~", "d/#a.csv#")
    touch("d/b.csv.part", "d/b.csv.crdownload", "d/.ipynb_checkpoints/a.csv", "d/__MACOSX/._a.csv")
    assert [name for name, _ in found(path)] == ["d/a.csv"]


def test_a_file_named_directly_is_taken_whatever_its_name():
    touch(".notes", "a[1].csv", "a1.csv")
    assert found(".notes", "a[1].csv") == [(".notes", None), ("a[1].csv", None)]


def test_a_glob_gives_files_as_if_named_and_folders_as_if_given():
    touch("runs [old]/b.csv", "runs [old]/a.csv", "runs [old]/sub/c.csv")
    assert found("runs [old]/*.csv") == [("runs [old]/a.csv", None), ("runs [old]/b.csv", None)]
    assert found("runs [old]/s*") == [("runs [old]/sub/c.csv", "c.csv")]
    assert found("runs [old]/**")[-1] == ("runs [old]/sub/c.csv", None)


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


@pytest.mark.parametrize("path", ["d", "d/*.csv"])
def test_a_broken_link_is_not_passed_over(path):
    touch("d/a.csv")
    Path("d/b.csv").symlink_to("gone")
    with pytest.raises(InputError, match=r"b\.csv is a link to nothing"):
        found(path)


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


def test_a_cache_inside_a_folder_is_no_input(tmp_path):
    (tmp_path / "cache/.kiln").mkdir(parents=True)
    (tmp_path / "cache/index.json").touch()
    (tmp_path / "a.json").touch()
    assert [file.path.name for file in find_files([tmp_path], [".json"])] == ["a.json"]
