"""Tiny random text encoders, and the team's inference pipeline as the reference for them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>bot\n{% if enable_thinking %}<think>{% endif %}"
    "{% endif %}"
)
PROMPTS = {
    "fox": "a red fox",
    "fox-running": "a red fox, running through deep snow at dawn",
    "hen": "a red hen",
    "cat": "一只猫 🐈",
    "owl": "an owl",
    "long": "a lighthouse on a cliff, waves breaking below, gulls overhead, oil on canvas " * 2,
}
_SIZES = {"vocab_size": 264, "initializer_range": 0.2}
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
_DECODER = {**_SIZES, **_LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", _DECODER),
    "qwen3_5": (
        "Qwen3_5ForCausalLM",
        "Qwen3_5TextConfig",
        _DECODER
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "gemma": ("Gemma3ForCausalLM", "Gemma3TextConfig", _DECODER | {"sliding_window": 16}),
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {**_SIZES, "n_embd": 32, "n_layer": 4, "n_head": 4}),
    "bert": ("BertForMaskedLM", "BertConfig", {**_SIZES, **_LAYERS, "num_attention_heads": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        "T5Config",
        {"vocab_size": 264, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 4, "num_heads": 4},
    ),
}


def make_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<|im_start|>", "<|im_end|>", "<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", chat_template=chat_template
    )


def make_model(folder, family="llama", seed=0, **changes):
    model_class, config_class, sizes = FAMILIES[family]
    torch.manual_seed(seed)
    config = getattr(transformers, config_class)(**sizes | changes)
    getattr(transformers, model_class)(config).save_pretrained(folder)
    make_tokenizer(None if family in ("bert", "t5") else CHAT_TEMPLATE).save_pretrained(folder)
    return folder


def write_prompts(path, prompts):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"id": id, "prompt": text}) + "\n" for id, text in prompts.items())
    path.write_text("".join(rows))
    return path


def reference(model, texts, *, system=None, chat=True, max_length=4096, layer=None):
    """Each text's states in float32, one forward pass each, with none of our code."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    encoder = encoder.encoder if encoder.config.is_encoder_decoder else encoder
    states = []
    for text in texts:
        if chat and tokenizer.chat_template:
            opening = [{"role": "system", "content": system}] if system else []
            text = tokenizer.apply_chat_template(
                [*opening, {"role": "user", "content": text}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=True,
            )
        inputs = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")
        with torch.no_grad():
            output = encoder(**inputs, output_hidden_states=True)
        states.append(
            (output.last_hidden_state if layer is None else output.hidden_states[layer])[0]
        )
    return states


def error(result, expected):
    assert result.shape == expected.shape
    return float(((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def assert_holds(cache, model, prompts, limit=0.005, **recipe):
    """The cache has exactly these prompts and the empty one, each with the right tensor."""
    assert set(cache) == {"", *prompts}
    for id, expected in zip(prompts, reference(model, prompts.values(), **recipe), strict=True):
        assert error(cache.get(id), expected) < limit, id
