"""`embed` on conversations, held against transformers' whole model."""

import random
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from tensorkiln import Cache
from tensorkiln.text.encoder import TextEncoder
from tensorkiln.text.forward import head, packed
from tests.conversations.chats import (
    CHATS,
    REWRITING,
    SYSTEM,
    TOOLS,
    VERBATIM,
    expected_tokens,
    said,
    whole_model,
)
from tests.store.toy import flip_bit, place_of
from tests.tiny import error, make_tokenizer

EXACT = ["--store-dtype", "float32"]
TOKENIZER = make_tokenizer()


def assert_predicts(tensors, logits, limit=1e-3):
    expected = logits.log_softmax(-1).topk(tensors["top_logprobs"].shape[-1])
    assert (tensors["top_logprobs"] - expected.values).abs().max() < limit
    assert (tensors["top_token_ids"] == expected.indices).float().mean() > 0.99  # near ties


def test_states_tokens_and_mask(embed_chats, chat_model, tmp_path):
    chats = CHATS | {"tools": {"messages": CHATS["tools"], "tools": TOOLS}}
    run = embed_chats(chats, "--layer", 1, 3, *EXACT)
    assert (run.json["encoder"]["path"], run.json["no_assistant"]) == ("packed", 0)
    assert "warning" not in run.err
    cache = Cache(tmp_path / "cache")
    assert set(cache) == set(CHATS)
    for id, messages in CHATS.items():
        ids, mask = expected_tokens(TOKENIZER, messages, TOOLS if id == "tools" else None)
        tensors, states = cache.tensors(id), whole_model(chat_model(), ids).hidden_states
        assert list(tensors) == ["states", "token_ids", "assistant_mask"]
        assert (tensors["token_ids"].tolist(), tensors["assistant_mask"].tolist()) == (ids, mask)
        assert cache.info(id)["assistant_tokens"] == sum(mask)
        assert error(cache.get(id), torch.cat([states[1], states[3]], -1)[0]) < 1e-4
        assert error(cache.get(id), torch.cat([states[2], states[3]], -1)[0]) > 0.1
    again = embed_chats(chats | {"new": CHATS["quoted"][:3]}, "--layer", 1, 3, *EXACT).json
    assert (again["added"], again["encoded"]) == (1, 1)


@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("llama", {}, ["--layer", 1, "--token-budget", 100]),
        ("llama", {}, ["--layer", 1, 4, "--fast-path", "padded"]),
        ("gpt2", {}, ["--fast-path", "plain", "--store-dtype", "float16"]),
        ("qwen3_5", {}, ["--store-dtype", "int8"]),
        ("gemma", {"final_logit_softcapping": 2.0}, []),
    ],
)
def test_top_logprobs(embed_chats, chat_model, tmp_path, family, changes, flags):
    model = chat_model(family, **changes)
    run = embed_chats(CHATS, "--top-logprobs", 5, *flags, model=model)
    assert "Falling back" not in run.err
    tensors = Cache(tmp_path / "cache").tensors("quoted")
    output = whole_model(model, tensors["token_ids"].tolist())
    assert_predicts(tensors, output.logits[0])
    with pytest.raises(AssertionError):
        assert_predicts(tensors, output.logits[0].roll(1, 0))
    wanted = output.hidden_states[1 if "--layer" in flags else -1][0]
    assert error(tensors["states"][:, :32], wanted) < 0.02


def test_top_logprobs_in_half_precision(embed_chats):
    assert embed_chats(CHATS, "--top-logprobs", 1, "--compute-dtype", "bfloat16").json["checked"]


def test_no_sequence_has_its_full_logits(embed_chats, chat_model):
    rows = []

    def count(module, _, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == 264:
            rows.append(output.numel() // 264)

    with torch.nn.modules.module.register_module_forward_hook(count):
        embed_chats(
            {"long": [said("user", "a" * 600), said("assistant", "b")]}, "--top-logprobs", 2
        )
        assert max(rows) == 128
        whole_model(chat_model(), [1] * 600)
        assert max(rows) == 600


@pytest.mark.parametrize(("longer_than", "message"), [(0, "does not work"), (64, "was not stored")])
def test_wrong_logprobs_are_not_stored(embed_chats, monkeypatch, tmp_path, longer_than, message):
    honest = head.LanguageHead.__call__

    def hot(self, states, dtype):
        return honest(self, states * (1.02 if len(states) > longer_than else 1), dtype)

    monkeypatch.setattr(head.LanguageHead, "__call__", hot)
    run = embed_chats({"one": CHATS["quoted"]}, "--top-logprobs", 3, status=1)
    assert message in run.err
    assert not list((tmp_path / "cache").glob("*.safetensors"))


def test_right_logprobs_of_wrong_tokens_are_not_stored(embed_chats, monkeypatch):
    def shifted(bits):
        tensors = head.predictions(bits)
        return tensors | {"top_token_ids": tensors["top_token_ids"].roll(1, 0)}

    monkeypatch.setattr("tensorkiln.text.chats.encoder.predictions", shifted)
    assert "does not work" in embed_chats(CHATS, "--top-logprobs", 3, status=1).err


def test_shared_turns_are_computed_once_even_past_the_budget(embed_chats, monkeypatch, tmp_path):
    chats = {
        f"{topic}{number}": [SYSTEM, said("user", topic * 1100), said("assistant", str(number))]
        for topic in "ab"
        for number in range(3)
    }
    packs, honest = [], packed.PackedModel.__call__

    def counted(self, pack, prefix=None):
        packs.append(pack)
        return honest(self, pack, prefix)

    def computed(*flags):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        embed_chats(chats, *flags)
        return sum(len(pack.tokens) for pack in packs)

    after_trial = TextEncoder.states
    monkeypatch.setattr(TextEncoder, "states", lambda *given: packs.clear() or after_trial(*given))
    monkeypatch.setattr(packed.PackedModel, "__call__", counted)
    sequences = [expected_tokens(TOKENIZER, one)[0] for one in chats.values()]
    distinct = len({tuple(ids[: at + 1]) for ids in sequences for at in range(len(ids))})
    shared_by_all = len(expected_tokens(TOKENIZER, [SYSTEM])[0]) + 6
    assert computed() <= distinct + shared_by_all
    assert computed("--token-budget", 1024) > 2 * distinct


def test_cut_and_unanswered_conversations_are_reported(embed_chats, cli, chat_model, tmp_path):
    chats = {
        "whole": CHATS["short"][1:],
        "cut": [said("user", "Hi"), said("assistant", "long " * 2000)],
        "lost": [said("user", "long " * 20), said("assistant", "Hi")],
        "unanswered": [said("user", "Hi")],
    }
    run = embed_chats(chats, "--max-length", 60)
    assert "Conversations longer than 60 tokens are truncated: 'cut', 'lost'." in run.err
    assert "left with no assistant token: 'lost', 'unanswered'." in run.err
    assert (run.json["truncated"], run.json["no_assistant"]) == (2, 2)
    cache, (ids, mask) = Cache(tmp_path / "cache"), expected_tokens(TOKENIZER, chats["cut"])
    assert cache.tensors("cut")["token_ids"].tolist() == ids[:60]
    assert cache.tensors("cut")["assistant_mask"].tolist() == mask[:60]
    assert cache.info("lost").items() >= {"truncated": True, "assistant_tokens": 0}.items()
    paths = ["--prompts", tmp_path / "prompts.jsonl", "--out", tmp_path / "cache"]
    again = cli("embed", "--model", chat_model(), *paths, "--max-length", 60).out
    assert "4 conversations" in again
    assert "Cut short: 2. With no assistant token: 2." in again
    flags = ["--max-length", 60, "--truncate", "error", "--rebuild"]
    assert "'cut', 'lost'. Shorten them" in embed_chats(chats, *flags, status=2).err


def test_an_unknown_mask_stores_nothing(embed_chats, chat_model, tmp_path):
    template = VERBATIM.replace("in messages", "in messages if m.role != 'tool' and not m.hide")
    model, hidden = chat_model(template=template), said("assistant", "Psst", hide=True)
    chats = {"short": CHATS["short"], "tools": CHATS["tools"], "odd": [*CHATS["short"], hidden]}
    refused = embed_chats(chats, "--dry-run", model=model, status=2).err
    assert re.search(r"odd: in \S+prompts.jsonl, the assistant's tokens cannot be known", refused)
    run = embed_chats(chats, "--on-error", "skip", "--system", "Hm.", model=model)
    assert list(Cache(tmp_path / "cache")) == ["short", "tools"]
    assert "does not use the key 'tool_calls', in 'tools'" in run.err
    assert "does not use text of the role tool, in 'tools'" in run.err
    assert "--system is not used where there is a system message: 'short', 'tools'" in run.err


@pytest.mark.parametrize("as_files", [True, False])
def test_tools_take_the_template_for_tools(embed_chats, chat_model, tmp_path, as_files):
    model = shutil.copytree(chat_model(), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    for_tools = "{% for tool in tools %}!{% endfor %}" + REWRITING
    tokenizer = make_tokenizer({"default": VERBATIM, "tool_use": for_tools})
    tokenizer.save_pretrained(model, save_jinja_files=as_files)
    rows = {"with": {"messages": CHATS["tools"], "tools": TOOLS}, "without": CHATS["short"]}
    embed_chats(rows, model=model)
    own, other = map(Cache(tmp_path / "cache").tensors, rows)
    for tensors, messages, tools in ((own, CHATS["tools"], TOOLS), (other, CHATS["short"], None)):
        expected = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        assert tensors["token_ids"].tolist() == expected
    assert (
        own["assistant_mask"].tolist()[1:] == expected_tokens(tokenizer, CHATS["tools"], TOOLS)[1]
    )


def test_a_default_system_message(embed_chats, tmp_path):
    embed_chats({"a": CHATS["short"][1:]}, "--system", SYSTEM["content"])
    ids = Cache(tmp_path / "cache").tensors("a")["token_ids"].tolist()
    assert ids == expected_tokens(TOKENIZER, CHATS["short"])[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--template", "none"], "cannot go with --template none"),
        (["--recipe", "flux2-klein"], "--padding masked"),
        (["--truncate", "prompt", "--drop-tokens", 2], "--truncate prompt or --drop-tokens 2"),
        (["--template-arguments.add_generation_prompt", "true"], "add_generation_prompt"),
        (["--template-arguments.tools", "sky"], "cannot go with --template-arguments.tools"),
        (["--top-logprobs", 265], "has 264 tokens"),
        (["--backend", "sglang"], "--backend sglang does not take conversations"),
    ],
)
def test_what_cannot_work_is_refused(embed_chats, flags, message):
    assert message in embed_chats(CHATS, "--dry-run", *flags, status=2).err


def test_models_that_cannot_do_it(embed_chats, tiny_model, chat_model, tmp_path):
    assert "has no chat template" in embed_chats(CHATS, model=tiny_model("bert"), status=2).err
    masked = embed_chats(CHATS, "--top-logprobs", 2, model=chat_model("bert"), status=2)
    assert "is no causal language model" in masked.err
    headless = shutil.copytree(chat_model(), tmp_path / "headless")
    transformers.AutoModel.from_pretrained(chat_model()).save_pretrained(headless)
    run = embed_chats(CHATS, "--top-logprobs", 2, model=headless, status=2)
    assert "has no lm_head" in run.err


def test_a_cache_keeps_its_kind(embed, embed_chats, chat_model, tmp_path):
    fox, model = {"fox": "a fox"}, chat_model()
    assert "needs conversations" in embed(fox, "--top-logprobs", 2, model=model, status=2).err
    assert "no_assistant" not in embed(fox, model=model).json
    assert "pass --conversations, with an --out" in embed_chats(CHATS, status=2).err
    refused = embed_chats(CHATS, "--conversations", "--rebuild", status=2)
    assert "is a cache of prompts. Choose another folder" in refused.err
    shutil.rmtree(tmp_path / "cache")
    embed_chats(CHATS, "--conversations")
    assert embed(fox, model=model).json["no_assistant"] == 1
    assert "a cache of conversations" in embed(fox, "--conversations=false", status=2).err


def test_repair_gives_the_same_tensors(embed_chats, cli, tmp_path):
    embed_chats(CHATS, "--top-logprobs", 2)
    before = Cache(tmp_path / "cache").tensors("tools")
    flip_bit(*place_of(tmp_path / "cache", "tools"))
    assert cli("cache", "repair", tmp_path / "cache", "--json").json["encoded"] == 1
    torch.testing.assert_close(Cache(tmp_path / "cache").tensors("tools"), before)


def test_collate_pads_every_tensor(embed_chats, tmp_path):
    embed_chats(CHATS, "--top-logprobs", 2)
    cache = Cache(tmp_path / "cache")
    [batch] = DataLoader(list(cache), batch_size=3, collate_fn=cache.collate)
    real = batch.pop("attention_mask")
    assert real.sum(1).tolist() == cache.lengths.tolist()
    assert not real.all()
    for name, padded in batch.items():
        own = [cache.tensors(id)[name] for id in cache]
        assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(own, batch_first=True))
    assert list(batch) == list(cache.tensors("short"))
    assert {one.shape[1] for one in cache.collate(["short"], pad_to=300).values()} == {300}
    with pytest.raises(ValueError, match="pad_to is 9"):
        cache.collate(["short"], pad_to=9)


@pytest.mark.parametrize("flags", [[], ["--top-logprobs", 4]], ids=["tokens", "logprobs"])
def test_the_example_learns(embed_chats, tmp_path, capsys, flags):
    draw, animals = random.Random(0), ["fox", "hen", "owl", "heron"]
    answers = (" ".join(draw.choices(animals, k=8)) for _ in range(40))
    chats = {n: [said("user", "Name some."), said("assistant", a)] for n, a in enumerate(answers)}
    embed_chats(chats, "--layer", 1, 3, *flags)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/train_head.py")
    example["main"]([str(tmp_path / "cache"), "--epochs", "15"])
    losses = [float(one) for one in re.findall(r"held-out loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.8 * losses[0]
