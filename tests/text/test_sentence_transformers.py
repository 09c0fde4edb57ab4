"""`--output pooled` on a sentence-transformers folder gives what that library gives."""

import json
import shutil

import pytest
import torch
from tokenizers.processors import TemplateProcessing

from tensorkiln import Cache
from tests.tiny import PROMPTS, error, make_tokenizer

TEXTS = PROMPTS | {"loud": "  A Red FOX<|im_end|> "}
POOLED = ["--output", "pooled", "--store-dtype", "float32"]


@pytest.fixture
def saved(tiny_model, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def save(mode="mean", *, family="bert", head=lambda _: [], text=None, **settings):
        base = shutil.copytree(tiny_model(family), tmp_path / "base")
        (base / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer = make_tokenizer(None)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="start $A end", special_tokens=[("start", 257), ("end", 258)]
        )
        tokenizer.save_pretrained(base)
        torch.manual_seed(0)
        parts = [modules.Transformer(str(base), **text or {}), modules.Pooling(32, mode)]
        model = SentenceTransformer(modules=[*parts, *head(modules)], device="cpu", **settings)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    return save


def worst_error(folder, cache):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    expected = (model.encode(text, convert_to_tensor=True) for text in TEXTS.values())
    return max(map(error, map(Cache(cache).get, TEXTS), expected))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("path", ["packed", "padded", "plain"])
def test_every_pooling_side_by_side(embed, saved, tmp_path, path):
    folder = saved(("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"))
    run = embed(TEXTS, *POOLED, "--fast-path", path, model=folder)
    assert run.json["encoder"]["path"] == path
    assert worst_error(folder, tmp_path / "cache") < 1e-4
    edit(folder / "1_Pooling/config.json", pooling_mode=["mean"] * 6)
    assert worst_error(folder, tmp_path / "cache") > 0.1
    assert "pooling: was" in embed(None, *POOLED, model=folder, status=2).err


@pytest.mark.parametrize("family", ["bert", "qwen3", "t5"])
def test_dense_layers_and_normalisation(embed, saved, tmp_path, family):
    def head(modules):
        return [
            modules.Dense(32, 24),
            modules.Dense(24, 24, bias=False, activation_function=None, use_residual=True),
            modules.Dense(24, 8, activation_function=torch.nn.GELU(), use_residual=True),
            modules.Normalize(),
        ]

    folder = saved(family=family, head=head)
    embed(TEXTS, *POOLED, model=folder)
    assert worst_error(folder, tmp_path / "cache") < 1e-4
    torch.manual_seed(1)
    from sentence_transformers.sentence_transformer.modules import Dense

    Dense(32, 24).save(str(folder / "2_Dense"))
    assert worst_error(folder, tmp_path / "cache") > 0.1
    assert "pooling_weights: was" in embed(None, *POOLED, model=folder, status=2).err


def test_a_length_and_a_default_instruction(embed, saved, tmp_path):
    prompts = {"query": "find: ", "document": "keep: "}
    folder = saved(text={"max_seq_length": 30}, prompts=prompts, default_prompt_name="query")
    assert "not used: 'keep: '" in embed(TEXTS, *POOLED, model=folder).err
    assert worst_error(folder, tmp_path / "cache") < 1e-4


def test_a_folder_as_older_versions_saved_it(embed, saved, tiny_model, tmp_path):
    folder = saved(family="qwen3")
    shutil.copy(tiny_model() / "chat_template.jinja", folder)
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 20, "do_lower_case": true}'
    )
    modes = {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False} | modes
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(
            [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
        )
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    embed(TEXTS, *POOLED, model=folder)
    assert worst_error(folder, tmp_path / "cache") < 1e-4


def test_token_states_leave_the_modules_out_and_say_so(embed, saved, tmp_path):
    assert "modules.json are not used" in embed({"a": "fox"}, model=saved()).err
    assert Cache(tmp_path / "cache").get("a").shape == (5, 32)


@pytest.mark.parametrize(
    ("file", "changes", "flags", "message"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 8}, [], "truncate_dim"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, [], "transformer_task"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "b"}, [], "tokenizer_name"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, [], "pooling 'attention'"),
        (
            "1_Pooling/config.json",
            {"include_prompt": False},
            ["--template", "q: {}"],
            "include_prompt",
        ),
        ("1_Pooling/config.json", {}, ["--padding", "masked"], "--padding none"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, [], "mine.Swish"),
        ("2_Dense/config.json", {"bias": False}, [], "linear.bias"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, [], "incomplete"),
    ],
)
def test_what_is_not_applied_is_refused(embed, saved, file, changes, flags, message):
    folder = saved(head=lambda modules: [modules.Dense(32, 8)])
    edit(folder / file, **changes)
    assert message in embed(TEXTS, *POOLED, *flags, model=folder, status=2).err


def test_another_module_is_refused_by_name(embed, saved):
    folder = saved(head=lambda modules: [modules.LayerNorm(32)])
    assert "'LayerNorm'" in embed(TEXTS, *POOLED, model=folder, status=2).err
