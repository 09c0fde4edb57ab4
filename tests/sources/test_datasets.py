"""Each form of dataset, through both commands: the pictures and the captions share their ids."""

import gzip
import io
import json
import subprocess
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln import Cache
from tensorkiln.sources.formats import parquet
from tensorkiln.sources.formats.tars import read_samples
from tensorkiln.sources.media import sources
from tensorkiln.tables import TableError
from tests.latents.conftest import latents, pipeline  # noqa: F401
from tests.prompts.conftest import write
from tests.vision.helpers import EXPECTED, MEDIA_FILES, MODEL, picture


def png(seed):
    picture(64, 64, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tar_bytes(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def write_parquet(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name, row_group_size=2)


@pytest.fixture
def pictures(latents):  # noqa: F811
    """Gives the seed of the picture that each id has, and the command's outcome."""
    for seed in range(4):
        write(f"known/{seed}.png", png(seed))
    latents("--media", "known", "--out", "known-cache")
    known = [Cache("known-cache").get(f"{seed}.png") for seed in range(4)]

    def run(*media, status=0):
        run.last = latents("--media", *media, "--prune", status=status)
        cache = {} if status else Cache("cache")
        close = [[torch.allclose(cache.get(id), one, atol=1e-4) for one in known] for id in cache]
        return {id: found.index(True) for id, found in zip(cache, close, strict=True)}

    return run


@pytest.fixture
def captions(cli, tiny_model):
    def run(*prompts, status=0):
        flags = "--model", tiny_model(), "--out", "text", "--prune"
        run.last = cli("embed", *flags, "--prompts", *prompts, status=status)
        cache = {} if status else Cache("text")
        return {id: cache.info(id)["source"] for id in cache if id}

    return run


def test_img2dataset(pictures, captions, monkeypatch):
    first = {"000.jpg": png(0), "000.json": b"{}", "000.txt": "a café\n".encode("utf-8-sig")}
    first |= {"002.json": b'{"caption": "an owl"}', "./002.JPG": png(1), "._002.jpg": b"junk"}
    write("set/0.tar", tar_bytes(first))
    write("set/1.tar", tar_bytes({"a/9.png": png(2), "a/9.depth.png": png(3), "a/9.txt": b"a fox"}))
    write_parquet("set/0.parquet", key=["000", "001"], caption=["a café", "failed"])
    write("set/0_stats.json", '{"count": 3}')
    assert pictures("set") == {"000": 0, "002": 1, "a/9": 2}
    assert "not used: 'depth.png'" in pictures.last.err
    assert "0.parquet" not in pictures.last.err
    assert captions("set") == {"000": "a café", "002": "an owl", "a/9": "a fox"}
    assert not any(Path("cache").rglob("*.jpg"))

    monkeypatch.setattr(sources, "read_archive", Mock(wraps=sources.read_archive))
    write("set/1.tar", tar_bytes({"8.png": png(3), "a/9.png": png(2)}))
    assert pictures("set") == {"000": 0, "002": 1, "8": 3, "a/9": 2}
    assert [call.args[0].location for call in sources.read_archive.call_args_list] == ["set/1.tar"]
    assert pictures.last.json["encoded"] == 1
    assert "1.tar: no sample has" in (captions("set", status=2) or captions.last.err)


def test_a_tar_that_gnu_tar_made_of_a_folder(pictures, captions):
    write("d/1.png", png(1)), write("d/1.caption", "one"), write(f"d/{'é' * 70}.png", png(2))
    Path("d/2.png").hardlink_to("d/1.png")
    Path("d/3.png").symlink_to("1.png")
    subprocess.run(["tar", "-cf", "a.tar", "-C", "d", "."], check=True)
    assert pictures("a.tar", "--on-error", "skip") == {"1": 1, "2": 1, "é" * 70: 2}
    assert "3.png at byte" in pictures.last.err
    assert captions("a.tar") == {"1": "one"}
    assert "have no caption" in captions.last.err


def test_faults_in_tars_are_named_with_their_place(pictures, captions):
    whole = tar_bytes({"1.png": png(1), "2.png": png(2)[:200], "3.png": png(3), "3.jpg": png(0)})
    write("a.tar", whole)
    pictures("a.tar", status=2)
    assert f"a.tar, 2.png at byte {whole.index(png(2)[:200]):,}" in pictures.last.err
    assert "several pictures" in pictures.last.err
    assert pictures("a.tar", "--media-column", "jpg") == {"3": 0}

    write("a.tar", tar_bytes({"1.png": png(1)})), write("b.tar", tar_bytes({"2.png": png(2)}))
    assert pictures("*.tar") == {"1": 1, "2": 2}
    write("b.tar", Path("b.tar").read_bytes()[:2000])
    for run in (pictures, captions):
        run("*.tar", status=2)
        assert "b.tar: the tar is cut or damaged within 2.png, at byte 2,000" in run.last.err
    assert pictures("*.tar", "--on-error", "skip") == {"1": 1, "2": 2}

    write("b.tar", tar_bytes({"1.png": png(2)}))
    pictures("*.tar", status=2)
    assert "'1': " in pictures.last.err
    pictures(write("c.tar.gz", gzip.compress(whole)), status=2)
    assert "Decompress it" in pictures.last.err


MEMBERS = st.dictionaries(
    st.from_regex(r"\A[a-c]{1,120}\.(jpg|txt)\Z"), st.binary(max_size=1100), min_size=1, max_size=5
)


@given(MEMBERS, st.data())
def test_a_tar_is_read_whole_or_refused(tmp_path_factory, members, data):
    path, whole = tmp_path_factory.getbasetemp() / "cut.tar", tar_bytes(members)
    length = data.draw(st.integers(0, len(whole)) | st.just(len(whole)))
    path.write_bytes(whole[: length // 512 * 512 if data.draw(st.booleans()) else length])
    try:
        parts = [part for sample in read_samples(path).values() for part in sample.values()]
    except TableError:
        assert length < len(whole)
        return
    with path.open("rb") as file:
        assert {part.name: part.read(file) for part in parts} == members


def test_two_tars_joined_with_cat_are_not_taken_for_the_first(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes({"1.txt": b"a"}) + tar_bytes({"2.txt": b"b"}))
    with pytest.raises(TableError, match=r"after 1\.txt"):
        read_samples(tmp_path / "a.tar")


def test_hugging_face_parquet(pictures, captions):
    cells = [{"bytes": png(0), "path": "x.png"}, {"bytes": png(1), "path": "x.png"}]
    cells += [{"bytes": png(2), "path": None}, {"bytes": None, "path": "../../loose.png"}]
    write("loose.png", png(3))
    write_parquet("set/data/train.parquet", image=cells, text=list("abcd"))
    ids = [f"data/train/{row}" for row in range(4)]
    assert pictures("set") == dict(zip(ids, range(4), strict=True))
    write("loose.png", png(0))
    assert pictures("set")[ids[3]] == 0
    assert captions("set").keys().isdisjoint(ids)
    assert "--id-column image" in captions.last.err
    assert captions("set", "--id-column", "image") == dict(zip(ids, "abcd", strict=True))


def test_parquet_with_ids_nulls_and_several_columns(pictures):
    before = [{"bytes": content} for content in (png(0), None, b"<html>")]
    write_parquet("a.parquet", id=[7, 8, 9], before=before, after=[{"bytes": png(1)}] * 3)
    pictures("a.parquet", status=2)
    assert "--media-column" in pictures.last.err
    assert pictures("a.parquet", "--media-column", "before", "--on-error", "skip") == {"7": 0}
    assert "a.parquet, row 2: its before is null" in pictures.last.err
    assert "a.parquet, row 3)" in pictures.last.err
    write_parquet("b.parquet", jpg=[png(2)])
    assert pictures("b.parquet") == {"b/0": 2}


@given(st.lists(st.integers(1, 105), max_size=40), st.sampled_from([1, 7, 100]))
def test_cells_in_any_order(tmp_path_factory, lines, group):
    path = tmp_path_factory.getbasetemp() / f"cells-{group}.parquet"
    if not path.exists():
        pq.write_table(pa.table({"jpg": [bytes([n]) for n in range(1, 101)]}), path, group)
    expected = [bytes([line]) if line <= 100 else None for line in lines]
    assert [parquet.read_cell(path, "jpg", line) for line in lines] == expected


def test_an_image_folder(pictures, captions):
    write("set/a/1.png", png(1))
    write("set/metadata.jsonl", '{"file_name": "a/1.png", "text": "one"}')
    assert pictures("set/metadata.jsonl") == pictures("set") == {"a/1.png": 1}
    assert list(captions("set").values()) == ["one"]
    assert "--id-column file_name" in captions.last.err
    assert captions("set", "--id-column", "file_name") == {"a/1.png": "one"}


@pytest.mark.parametrize("indent", [None, 1])
def test_coco(pictures, captions, indent):
    notes = [(7, 1, "a cat"), (8, 2, "a dog"), (9, 1, "a pet")]
    coco = {"info": {}, "images": [{"id": n, "file_name": f"{n}.png"} for n in (1, 2, 3)]}
    coco["annotations"] = [dict(zip(("id", "image_id", "caption"), n, strict=True)) for n in notes]
    name = write("coco/annotations/captions_val2017.json", json.dumps(coco, indent=indent))
    for seed in (1, 2, 3):
        write(f"coco/val2017/{seed}.png", png(seed))
    assert pictures(name) == {"1.png": 1, "2.png": 2, "3.png": 3}
    Path("coco/val2017").rename("elsewhere")
    pictures(name, status=2)
    assert "--media-root" in pictures.last.err
    assert pictures(name, "--media-root", "elsewhere") == {"1.png": 1, "2.png": 2, "3.png": 3}
    assert captions(name) == {"7": "a cat", "8": "a dog", "9": "a pet"}
    by_picture = {"1.png#0": "a cat", "1.png#1": "a pet", "2.png#0": "a dog"}
    assert captions(name, "--variants") == by_picture
    assert "no caption: '3.png'" in captions.last.err
    captions(write(name, Path(name).read_bytes()[:-30]), status=2)
    assert "not valid JSON" in captions.last.err


def test_a_coco_id_of_two_pictures_captions_neither(captions):
    images = [{"id": id, "file_name": f"{name}.png"} for id, name in zip("112", "abc", strict=True)]
    notes = [{"image_id": id, "caption": text} for id, text in zip("112", "xyz", strict=True)]
    name = write("c.json", json.dumps({"images": images, "annotations": notes}))
    assert captions(name, "--variants", "--on-error", "skip") == {"c.png#0": "z"}
    assert "two images have the id 1" in captions.last.err


def test_kohyas_metadata(pictures, captions):
    write("img/one.v2.png", png(1)), write("img/two.png", png(2))
    entries = {"one.v2": {"caption": "a cat", "tags": "indoors"}, "two.png": {"tags": "dog"}}
    write("meta.json", json.dumps(entries, indent=2).encode("utf-16"))
    assert pictures("meta.json", "--media-root", "img") == {"one.v2": 1, "two.png": 2}
    assert captions("meta.json") == {"one.v2": "a cat, indoors", "two.png": "dog"}
    assert captions("meta.json", "--prompt-column", "tags")["one.v2"] == "indoors"


def test_kohyas_folders(captions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("10_red fox/a.png", "10_red fox/b.png", "2024_trip/c.png"):
        write(f"set/{name}", png(0))
    assert captions("set") == {"10_red fox/a": "red fox", "10_red fox/b": "red fox"}
    assert "folder's name" in captions.last.err
    write("set/10_red fox/b.caption", "asleep")
    assert captions("set") == {"10_red fox/a": "red fox", "10_red fox/b": "asleep"}


def test_an_archive_beside_loose_inputs_is_named_and_not_read(pictures, captions):
    write("set/a.png", png(0)), write("set/a.txt", "loose")
    write("set/backup.tar", tar_bytes({"b.png": png(1), "b.txt": b"packed"}))
    assert (pictures("set"), captions("set")) == ({"a.png": 0}, {"a": "loose"})
    assert "backup.tar" in pictures.last.err
    assert "backup.tar" in captions.last.err
    assert pictures("set", "set/backup.tar") == {"a.png": 0, "b": 1}


def test_ming_reads_pictures_and_videos_from_a_tar(cli, tmp_path):
    names = ("small.png", "clip.mkv")
    tar = write(tmp_path / "a.tar", tar_bytes({n: (MEDIA_FILES / n).read_bytes() for n in names}))
    flags = "--video-min-pixels=4096", "--compute-dtype=float32", "--store-dtype=float32"
    cli("embed-media", "--model", MODEL, "--media", tar, "--out", tmp_path / "cache", *flags)
    for name in names:
        stored = Cache(tmp_path / "cache").get(name.partition(".")[0])
        assert (stored - EXPECTED[f"{name}/embeds"]).abs().max() < 1e-5
