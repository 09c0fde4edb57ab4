"""Each fault is put into the converter itself, and the gate must keep the folder unpublished."""

import functools
import math
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import HrmTextForCausalLM
from transformers.cache_utils import DynamicLayer

from tensorkiln.checkpoints import build
from tensorkiln.checkpoints.export import Export
from tensorkiln.checkpoints.hrm import adapter as hrm
from tensorkiln.checkpoints.hrm.settings import RunSettings
from tensorkiln.core.fingerprint import digest_file
from tests.checkpoints.runs import FIXTURE, contents, edit_state, failed, read_json

FIRST, SECOND = (f"model.L_module.layers.{layer}.attn.o_proj.weight" for layer in (0, 1))


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ({"num_hidden_layers": 4}, "loads"),
        ({"num_hidden_layers": 1}, "loads"),
        ({"vocab_size": 300}, "loads"),
        ({"model_type": "unheard_of"}, "loads"),
        ({"prefix_lm": False}, "logits"),
        ({"rope_theta": 11000.0}, "logits"),
        ({"embedding_scale": 1.01 * math.sqrt(32)}, "logits"),
        ({"L_cycles": 2}, "logits"),
    ],
)
def test_a_wrong_config_is_caught(convert, out, monkeypatch, fault, caught_by):
    right = hrm.model_config
    monkeypatch.setattr(hrm, "model_config", lambda run: right(run) | fault)
    assert set(failed(convert(verify="full", status=1))) == {caught_by}
    assert not out.exists()


def test_the_reference_does_not_share_the_adapters_mistakes(convert, monkeypatch):
    monkeypatch.setattr(RunSettings, "embedding_std", 0.02)
    assert set(failed(convert(verify="full", status=1))) == {"logits"}


def test_tensors_swapped_by_the_key_map_are_caught(convert, out, monkeypatch):
    convert("--ckpt_epoch", 2)
    before = contents(out)
    right, swap = hrm.exported_name, {FIRST: SECOND, SECOND: FIRST}
    monkeypatch.setattr(hrm, "exported_name", lambda name: swap.get(right(name), right(name)))
    assert set(failed(convert(verify="full", status=1))) == {"logits"}
    assert contents(out) == before


def test_tensors_swapped_in_the_file_are_caught(convert, monkeypatch):
    right = build.build

    def swapping(plan, folder):
        files = right(plan, folder)
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        tensors[FIRST], tensors[SECOND] = tensors[SECOND], tensors[FIRST]
        save_file(tensors, folder / "model.safetensors")
        return files

    monkeypatch.setattr(build, "build", swapping)
    assert failed(convert(status=1))["tensors"]["offenders"] == [FIRST, SECOND]


def test_a_key_that_no_rule_explains_is_caught(convert, monkeypatch):
    monkeypatch.setattr(hrm, "Export", lambda **fields: Export(**fields | {"dropped": {}}))
    assert "model.lm_head.weight" in failed(convert(status=1))["tensors"]["offenders"]


@pytest.mark.parametrize(("value", "problem"), [(math.nan, "not finite"), (1e6, "overflows")])
def test_weights_that_are_not_finite_are_caught(convert, run, value, problem):
    edit_state(run, lambda s: s["optim"]["state"]["lm_head.weight"]["param_ema"][3].fill_(value))
    check = failed(convert("--dtype", "float16", status=1))["tensors"]
    assert check["offenders"] == ["lm_head.weight"]
    assert problem in check["detail"]


def test_a_faulty_cache_is_caught(convert, monkeypatch):
    right = DynamicLayer.update

    def fading(self, *given, **options):
        keys, values = right(self, *given, **options)
        self.values = values * 0.99
        return keys, values

    monkeypatch.setattr(DynamicLayer, "update", fading)
    assert "cached_logits" in failed(convert(verify="full", status=1))["kv_cache"]["offenders"]


def test_a_file_that_cannot_be_read_back_is_caught(convert, monkeypatch):
    right = build.build

    def cutting(plan, folder):
        files = right(plan, folder)
        os.truncate(folder / "model.safetensors", 1000)
        return files

    monkeypatch.setattr(build, "build", cutting)
    assert "cannot be read back" in failed(convert(status=1))["tensors"]["detail"]


def test_a_tokenizer_that_transformers_cannot_load_is_caught(convert, run):
    (run / "tokenizer/tokenizer_config.json").write_text('{"unk_token": 7}')
    assert set(failed(convert(status=1))) == {"loads"}


def test_logits_that_are_wrong_only_without_a_prefix_are_caught(convert, monkeypatch):
    right = HrmTextForCausalLM.forward

    @functools.wraps(right)
    def all_prefix_by_default(self, input_ids, **options):
        options.setdefault("token_type_ids", torch.ones_like(input_ids))
        return right(self, input_ids, **options)

    monkeypatch.setattr(HrmTextForCausalLM, "forward", all_prefix_by_default)
    assert set(failed(convert(verify="full", status=1))) == {"logits"}


def test_a_cache_that_cannot_be_checked_does_not_pass(convert, monkeypatch):
    monkeypatch.setattr(HrmTextForCausalLM, "can_generate", classmethod(lambda _: False))
    check = convert(verify="full").json["checks"][3]
    assert (check["passed"], check["detail"][:7]) == (False, "not run")


def test_verify_load_says_what_it_skipped(convert):
    record = convert().json
    assert (record["verify"], record["parity"]) == ("load", None)
    assert [check["passed"] for check in record["checks"]] == [True, True, False, False]
    assert all("--verify load" in check["detail"] for check in record["checks"][2:])


def test_the_record(export):
    record = read_json(export / "conversion.json")
    assert [c["name"] for c in record["checks"]] == ["tensors", "loads", "logits", "kv_cache"]
    assert all(c["passed"] and c["figure"] <= c["limit"] for c in record["checks"])
    assert "optim.state.lm_head.weight.exp_avg" in record["dropped_keys"]["optimizer state"]
    assert record["files"] == {
        path.name: {"bytes": path.stat().st_size, "xxh3_128": digest_file(path)}
        for path in export.iterdir()
        if path.name != "conversion.json"
    }
    for content in contents(export).values():
        assert bytes(FIXTURE.parent) not in content
        assert bytes(export.parent) not in content
