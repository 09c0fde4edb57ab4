import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from tensorkiln import Cache, KilnError
from tensorkiln.store.read import shards
from tests.tiny import PROMPTS


@pytest.fixture
def cache(embed, tmp_path):
    embed(PROMPTS, "--shard-size", 1)
    return Cache(tmp_path / "cache")


def test_lookups(cache):
    assert len(cache) == 7
    assert list(cache) == sorted(["", *PROMPTS])
    assert "fox" in cache
    assert "wolf" not in cache
    assert None not in cache
    assert torch.equal(cache.by_prompt("a red hen"), cache.get("hen"))
    assert cache.info("hen") == {"tokens": len(cache.get("hen")), "source": "a red hen"}
    with pytest.raises(KeyError):
        cache.get("wolf")
    with pytest.raises(KeyError):
        cache.by_prompt("hen")


def test_a_batch_is_padded_on_the_right(cache):
    ids = ["owl", "long", ""]
    padded, mask = cache.batch(ids)
    assert padded.shape == (3, len(cache.get("long")), 32)
    for row, id in enumerate(ids):
        assert torch.equal(padded[row][mask[row]], cache.get(id))
        assert mask[row, 0]
    assert not padded[~mask].any()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_keep_the_version(cache, embed, start):
    expected = [cache.get(id) for id in PROMPTS]
    embed(PROMPTS | {"fox": "another fox"})
    loader = DataLoader(
        cache, sampler=list(PROMPTS), batch_size=None, num_workers=1, multiprocessing_context=start
    )
    assert all(torch.equal(*pair) for pair in zip(loader, expected, strict=True))
    assert len(pickle.dumps(cache)) < 500


def test_open_files_are_bounded(cache, monkeypatch):
    monkeypatch.setattr(shards, "MAX_OPEN_FILES", 2)
    cache = Cache(cache._root)
    assert "fox" in cache  # so its one segment is open
    before = len(os.listdir("/proc/self/fd"))
    for id in cache:
        cache.get(id)
    assert len(os.listdir("/proc/self/fd")) <= before + 2


def test_it_does_not_need_the_index(cache, tmp_path):
    (tmp_path / "cache/index.json").write_text("not JSON")
    assert torch.equal(Cache(tmp_path / "cache").get("fox"), cache.get("fox"))


def test_a_folder_with_only_an_index_and_shards(tmp_path):
    tensors = {"a": torch.randn(3, 4).bfloat16(), "": torch.randn(1, 4).bfloat16()}
    save_file(tensors, tmp_path / "shard-0-0.safetensors")
    (tmp_path / "index.json").write_text(
        json.dumps(dict.fromkeys(tensors, "shard-0-0.safetensors"))
    )
    cache = pickle.loads(pickle.dumps(Cache(tmp_path)))
    assert cache.version is None
    assert all(torch.equal(cache.get(id), tensor) for id, tensor in tensors.items())
    assert not (tmp_path / ".kiln").exists()


def test_what_is_not_there_is_explained(cache, tmp_path):
    with pytest.raises(KilnError, match="no published cache"):
        Cache(tmp_path / "elsewhere")
    with pytest.raises(KilnError, match=cache.version):
        Cache(tmp_path / "cache", version="../head")


def test_a_position_is_no_id_and_one_id_is_no_batch(toy):
    toy.update({"f": "fox", "o": "owl"})
    with pytest.raises(KeyError, match=r"collate_fn=cache\.batch"):
        Cache(toy.root)[0]
    with pytest.raises(ValueError, match="a list"):
        Cache(toy.root).batch("fo")
