import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorkiln import Cache
from tensorkiln.store.write.build import Builder
from tensorkiln.text import encoder
from tests.store.toy import contents, flip_bit, place_of
from tests.tiny import PROMPTS, assert_holds, reference, write_prompts

SHARDS = {
    "shard-0-0.safetensors": ["", "fox", "owl"],
    "shard-0-1.safetensors": ["fox-running", "long"],
    "shard-1-0.safetensors": ["hen", "cat"],
}


@pytest.fixture
def out(tiny_model, tmp_path):
    """What the old script wrote. Each token is 4% off, as after a pass in bfloat16."""
    texts, out = {"": ""} | PROMPTS, tmp_path / "cache"
    out.mkdir()
    states = dict(zip(texts, reference(tiny_model(), texts.values()), strict=True))
    for name, ids in SHARDS.items():
        save_file({id: (1.04 * states[id]).bfloat16() for id in ids}, out / name)
    index = {id: name for name, ids in SHARDS.items() for id in ids}
    (out / "index.json").write_text(json.dumps(index))
    return out


@pytest.fixture
def adopt(cli, tiny_model, tmp_path, out):
    def run(prompts, *flags, model=None, dtype="float32", status=0):
        path = write_prompts(tmp_path / "prompts.jsonl", prompts)
        given = ["--model", model or tiny_model(), "--prompts", path, "--compute-dtype", dtype]
        return cli("cache", "adopt", out, *given, "--json", *flags, status=status)

    return run


def old_files(out):
    return {name: contents(out)[name] for name in SHARDS}


def test_embed_points_to_adopt_and_changes_nothing(embed, out):
    before = contents(out)
    assert "cache adopt" in embed(PROMPTS, status=2).err
    assert contents(out) == before
    assert not (out / ".kiln").exists()


def test_a_good_cache_is_taken_over_where_it_lies(adopt, embed, cli, tiny_model, out):
    before = old_files(out)
    done = adopt(PROMPTS).json
    assert (done["adopted"], done["queued"], done["version"]) == (7, 0, Cache(out).version)
    assert 0.03 < done["worst_error"] < 0.05
    assert "kept its token count" in done["caveat"]
    assert embed(None).json["shards"] == 0
    cli("cache", "verify", out)
    assert_holds(Cache(out, verify=True), tiny_model(), PROMPTS, limit=0.05)
    assert embed({"twin": PROMPTS["hen"]}).json["encoded"] == 0
    assert old_files(out) == before
    assert "already" in adopt(PROMPTS, status=2).err


def test_what_fails_is_queued_and_the_old_index_serves_until_then(adopt, embed, tiny_model, out):
    tensors = load_file(out / "shard-0-0.safetensors")
    tensors = {id: tensor.clone() for id, tensor in tensors.items()}
    tensors["owl"][3, 3] = torch.nan
    save_file(tensors, out / "shard-0-0.safetensors")
    index = (out / "index.json").read_bytes()
    # One edit changes the length, and one keeps it, which only the sample can catch.
    prompts = PROMPTS | {"long": "short now", "hen": "a red pen", "new": "a newt"}
    for _ in range(2):
        done = adopt(prompts).json
        assert done["failed"].keys() == {"owl", "long", "hen", "cat"}
        assert (done["adopted"], done["queued"], done["version"]) == (3, 5, None)
    assert (out / "index.json").read_bytes() == index
    assert "weights: was" in embed(None, model=tiny_model(seed=1), status=2).err
    assert embed(None).json["encoded"] == 5
    assert_holds(Cache(out, verify=True), tiny_model(), prompts, limit=0.05)


def test_another_model_or_recipe_adopts_nothing(adopt, embed, tiny_model, out):
    before = old_files(out)
    assert "from the model's" in adopt(PROMPTS, model=tiny_model(seed=1), status=1).err
    assert "its shape is" in adopt(PROMPTS, "--template", "none", status=1).err
    assert old_files(out) == before
    assert "cache adopt" in embed(None, status=2).err


def test_ids_with_no_prompt_need_a_decision(adopt, out):
    fewer = {id: text for id, text in PROMPTS.items() if id != "owl"}
    assert "'owl'" in adopt(fewer, status=2).err
    assert adopt(fewer, "--prune").json["dropped"] == 1
    assert "owl" not in Cache(out)


def test_a_dry_run_checks_lengths_and_files_alone(adopt, out, monkeypatch):
    monkeypatch.setattr(encoder.TextEncoder, "__init__", None)
    monkeypatch.setattr(Builder, "load", None)
    os.truncate(out / "shard-1-0.safetensors", 500)
    before = contents(out)
    assert adopt(PROMPTS | {"fox": "a"}, "--dry-run").json["failed"].keys() == {"fox", "hen", "cat"}
    assert contents(out) == before


def test_adopted_shards_are_repaired_but_never_deleted(adopt, cli, tiny_model, out):
    adopt(PROMPTS)
    flip_bit(*place_of(out, "hen"))
    assert cli("cache", "repair", out, "--compute-dtype", "float32", "--json").json["encoded"] == 1
    done = cli("cache", "gc", out, "--grace-hours", 0, "--json").json
    assert done["unneeded_adopted"] == ["shard-1-0.safetensors"]
    assert len(old_files(out)) == 3
    (out / "shard-1-0.safetensors").unlink()
    shutil.rmtree(out / ".kiln")
    assert adopt(PROMPTS).json["queued"] == 0
    assert_holds(Cache(out, verify=True), tiny_model(), PROMPTS, limit=0.05)


def edit_shard(out, name, change):
    save_file(
        {id: change(id, one.clone()) for id, one in load_file(out / name).items()}, out / name
    )


@pytest.mark.parametrize(
    ("dtype", "change", "reason"),
    [
        ("float32", lambda id, one: one * 1.06 if id == "hen" else one, "'hen' is 10% from"),
        ("bfloat16", lambda id, one: one * 1.25 if id == "hen" else one, "from the model's"),
        ("float32", lambda _, one: one.half(), "it is F16"),
    ],
)
def test_a_shard_just_outside_the_limits_is_not_adopted(adopt, out, dtype, change, reason):
    edit_shard(out, "shard-1-0.safetensors", change)
    failed = adopt(PROMPTS, dtype=dtype).json["failed"]
    assert failed.keys() == {"hen", "cat"}
    assert reason in failed["hen"]


def test_an_unfinished_adoption_vouches_for_no_other_model_or_prompt(adopt, tiny_model):
    unfinished = PROMPTS | {"new": "a newt"}
    assert adopt(unfinished).json["version"] is None
    assert adopt(unfinished | {"hen": "a red pen"}).json["failed"].keys() == {"hen", "cat"}
    assert "from the model's" in adopt(unfinished, model=tiny_model(seed=1), status=1).err


def test_a_shard_that_changes_while_it_is_read_is_not_adopted(adopt, out, monkeypatch):
    def touch_and_pass(_):
        (out / "shard-0-0.safetensors").touch()
        return True

    monkeypatch.setattr("tensorkiln.store.upkeep.adopt.is_finite", touch_and_pass)
    assert "changed while it was being read" in adopt(PROMPTS, status=1).err


def test_a_shard_that_was_rewritten_after_its_check_is_checked_again(adopt, out):
    assert adopt(PROMPTS | {"new": "a newt"}).json["version"] is None
    path = out / "shard-1-0.safetensors"
    negated = {id: -tensor for id, tensor in load_file(path).items()}
    save_file(negated, path)
    assert adopt(PROMPTS).json["failed"].keys() == negated.keys()


def test_a_copy_never_replaces_another_adopted_shard_of_its_name(adopt, out, cli, tmp_path):
    other, name = shutil.copytree(out, tmp_path / "other"), next(iter(SHARDS))
    adopt(PROMPTS)
    for _ in range(2):
        cli("cache", "copy", out, tmp_path / "copy")
    shutil.rmtree(out), other.rename(out)
    save_file({id: one / 1.04 for id, one in load_file(out / name).items()}, tmp_path / name)
    (tmp_path / name).replace(out / name)
    adopt(PROMPTS)
    assert f"has another {name}" in cli("cache", "copy", out, tmp_path / "copy", status=2).err
    cli("cache", "verify", tmp_path / "copy")
