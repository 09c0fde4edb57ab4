import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tensorkiln import Cache, KilnError, TrainingSet
from tensorkiln.storage.copies import LocalCopies
from tensorkiln.store.read.ahead import Span, joined
from tests.store.toy import flip_bit, place_of, tensor_of
from tests.training.conftest import add, prepare, whole  # noqa: F401

ROWS = {f"r{n}": f"row {n}" for n in range(6)}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_after_their_parent_has(toy, tmp_path, start):
    toy.update(ROWS)
    cache = Cache(str(toy.root), local_dir=tmp_path / "local")
    cache.batch(["r0", "r1"])
    options = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    read = DataLoader(cache, None, sampler=list(ROWS), timeout=300, **options)
    for tensor, text in zip(read, ROWS.values(), strict=True):
        assert torch.equal(tensor, tensor_of("one", text))


def test_damage_is_found_in_the_bucket_and_mended_in_the_local_folder(toy, tmp_path):
    toy.update(ROWS)
    flip_bit(*place_of(toy.root, "r5"))
    cache = Cache(toy.root, local_dir=tmp_path / "local")
    with pytest.raises(KilnError, match="fails its checksum"):
        cache.batch(["r4", "r5"])
    with pytest.raises(KilnError, match="fails its checksum"):  # others would read its copy
        Cache(toy.root, verify=False, local_dir=tmp_path / "local").get("r5")
    cache.get("r0")
    for path in tmp_path.glob("local/*/??/*"):
        flip_bit(path, -1)
    assert torch.equal(
        Cache(toy.root, local_dir=tmp_path / "local")["r0"], tensor_of("one", "row 0")
    )


def test_a_set_in_a_bucket_gives_the_batches_of_one_on_a_disk(prepare, bucket, proxy, cli):  # noqa: F811
    for seed in range(12):
        add(f"{seed}.png", f"fox {seed}", seed)
    flags = "--mirror", "--store-dtype", "float32"
    prepare(*flags, name="flux")
    assert prepare(*flags, "--out", f"{bucket}/set", name="flux").json["samples"] == 12
    assert prepare(*flags, "--out", f"{bucket}/set", name="flux").json["encoded"] == 0
    cli("cache", "copy", "set", f"{bucket}/copy")
    cli("cache", "copy", f"{bucket}/set", "down")
    assert not Path("s3:").exists()

    def epoch(samples):
        batches = samples.loader(4, caption_dropout=0.3, num_workers=2)
        return [{k: v for k, v in one.items() if k not in ("ids", "captions")} for one in batches]

    expected = epoch(TrainingSet("set"))
    shutil.rmtree("set")
    for place in (f"{bucket}/copy", "down"):
        cli("cache", "gc", place, "--grace-hours", 0)
        cli("cache", "verify", place)
        torch.testing.assert_close(epoch(TrainingSet(place)), expected)
    samples = TrainingSet(f"{bucket}/set", local_dir="local")
    proxy.requests.clear()
    torch.testing.assert_close(epoch(samples), expected)
    assert (
        0 < sum("safetensors" in path for _, path in proxy.requests) < 12
    )  # neighbours are joined
    proxy.requests.clear()
    torch.testing.assert_close(epoch(samples), expected)
    assert not proxy.requests


def test_the_local_folder_keeps_to_its_limit(tmp_path):
    sharing = [LocalCopies(tmp_path, 50_000) for _ in range(2)]
    for number in range(40):
        sharing[number % 2].put(str(number), bytes([number]) * 4000)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/??/*")) <= 50_000
    assert (sharing[0].get("0"), sharing[0].get("39")) == (None, bytes([39]) * 4000)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 40), st.integers(1, 9)), unique=True)
)
def test_joined_requests_hold_each_span_once(places):
    spans = [Span(file, offset << 18, size << 18) for file, offset, size in places]
    groups = list(joined(spans))
    assert [span for group in groups for span in group] == sorted(spans)
    for group in groups:
        assert len({span.file for span in group}) == 1
        assert max(one.offset + one.size for one in group) - group[0].offset <= 8 << 20


def test_the_client_is_imported_only_for_a_bucket(embed, tmp_path):
    embed({"a": "a fox"})
    code = "import sys; from tensorkiln import Cache; Cache(sys.argv[1])['a']; "
    code += "assert 'botocore' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "cache"], check=True)
