import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tensorkiln import Cache
from tensorkiln.core.errors import InputError
from tensorkiln.sources.media.find import find_media
from tensorkiln.sources.media.settings import MediaSourceSettings
from tests.core.test_sources import forbidden, touch
from tests.vision.helpers import MODEL


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def find(*paths, skip=False):
    return find_media(MediaSourceSettings(media=paths, on_error="skip" if skip else "fail"))


def ids(sources):
    return [file.id for file in sources.files]


def test_files_that_may_be_data_and_are_not_read_share_one_line(caplog):
    touch("d/a.png", "d/a.txt", "d/a.caption", "d/a.json", "d/a.npz", "d/@eaDir/a.png/THUMB.jpg")
    touch("d/b.MTS", "d/c.mts", "d/metadata.csv")
    assert ids(find("d")) == ["a.png"]
    (warning,) = caplog.messages
    assert "not read: 2 .mts (d/b.MTS, ...), 1 .csv (d/metadata.csv)." in warning

    Path("d/metadata.csv").write_text("video\nb.MTS\nc.mts\n")
    assert ids(find("d", "d/metadata.csv")) == ["a.png", "b.MTS", "c.mts"]
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", '{"file_name": "a.png", "text": "an owl"}\n' * 200),
        ("metadata.csv", "file_name,text\na.png,an owl\n"),
    ],
)
def test_a_table_with_no_column_of_paths_is_one_problem_that_names_its_columns(name, content):
    Path(name).write_text(content)
    assert ids(find(name)) == ["a.png"]
    Path(name).write_text(content.replace("file_name", "photo"))
    with pytest.raises(InputError, match=r"\(found: 'photo', 'text'\). Name .* --media-column"):
        find(name)
    assert ids(find_media(MediaSourceSettings(media=[name], media_column="photo"))) == ["a.png"]


def test_a_table_of_pictures_is_told_from_a_table_of_paths():
    pq.write_table(pa.table({"image": [{"bytes": b"\x89PNG", "path": "a.png"}]}), "a.parquet")
    pq.write_table(pa.table({"image": ["b.png"]}), "b.parquet")
    found = find("*.parquet")
    assert ([Path(name).name for name in found.archives], ids(found)) == (["a.parquet"], ["b.png"])


def test_no_remedy_names_a_flag_that_the_command_lacks():
    Path("a.csv").write_bytes("image\ncafé.png\n".encode("cp1252"))
    Path("b.csv").write_bytes("image\né.png\n".encode() + b"\xff.png\n")
    touch("café.png", "é.png")
    sources = find("a.csv", "b.csv")
    assert ids(sources) == ["café.png", "é.png"]
    for (message,) in (sources.notices, sources.problems):
        assert message.endswith("UTF-8.")


def test_a_table_that_cannot_be_read_is_an_error_or_skipped_whole(tmp_path):
    Path("cut.json").write_text('[{"image": "a.png"}, {"image": "b')
    Path("closed.csv").write_text("image\nc.png\n")
    Path("whole.csv").write_text("image\nd.png\n")
    assert ids(find("closed.csv", "whole.csv")) == ["c.png", "d.png"]
    with forbidden("closed.csv"):
        for name in ("cut.json", "closed.csv"):
            with pytest.raises(InputError, match=name):
                find(name, "whole.csv")
        sources = find("cut.json", "*.csv", skip=True)
    assert (ids(sources), len(sources.problems)) == (["d.png"], 2)
    assert sources.unread == [str(tmp_path / "cut.json"), str(tmp_path / "closed.csv")]


@pytest.mark.parametrize("path", ["d", "d/**/*.png", "d/*/list.csv"])
def test_pruning_spares_the_pictures_of_an_unmounted_volume(cli, path):
    def embed(*flags, status=0):
        paths = ("--model", MODEL, "--media", path, "other", "--out", "cache")
        outcome = cli("embed-media", *paths, "--prune", *flags, status=status)
        return sorted(Path(id).stem for id in Cache("cache")), outcome.err

    for shade, name in enumerate(["d/local/a", "volume/b", "other/c", "other/gone/x"]):
        touch(f"{name}.png")
        Image.new("RGB", (64, 64), (shade * 60, 0, 0)).save(f"{name}.png")
    Path("d/local/list.csv").write_text("image\na.png\n")
    Path("volume/list.csv").write_text("image\nb.png\n")
    Path("d/linked").symlink_to("../volume")
    assert embed()[0] == ["a", "b", "c", "x"]

    Path("volume").rename("away")
    shutil.rmtree("other/gone")
    for flags, status, expected in [((), 2, "abcx"), (("--on-error", "skip"), 0, "abc")]:
        stems, said = embed(*flags, status=status)
        assert stems == list(expected)
        assert "d/linked: this link" in said
