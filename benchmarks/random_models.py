"""Qwen3.5 with random weights, made without a network: speed depends on the shape alone."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# Like Qwen3.5's own, it puts three tokens before the prompt.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)
# Heads keep their size, so the small one has the proportions of the large.
SHAPES = {
    "random-qwen3.5-9b": {"width": 4096, "layers": 32},
    "random-qwen3.5-small": {"width": 512, "layers": 8},
}


def make_model(folder, shape, texts, device):
    width = SHAPES[shape]["width"]
    tokenizer = _train_tokenizer(texts)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=SHAPES[shape]["layers"],
        head_dim=256,
        num_attention_heads=width // 256,
        num_key_value_heads=max(1, width // 1024),
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=width // 256,
        linear_num_value_heads=width // 128,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _train_tokenizer(texts):
    """It gives about a token a word, as a real one does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>", "<think>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*texts, "user", "assistant"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )
