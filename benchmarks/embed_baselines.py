"""The other ways to encode prompts, on the very tokens that tensorkiln encodes."""

import time

import torch
from transformers import AutoModel


def spread(count, wanted, batch=1):
    """About `wanted` places among `count`, as whole batches at even distances."""
    batches = [range(start, min(start + batch, count)) for start in range(0, count, batch)]
    taken = min(len(batches), max(1, wanted // batch))
    return [batches[int((number + 0.5) * len(batches) / taken)] for number in range(taken)]


@torch.inference_mode()
def plain_loop(folder, tokenizer, texts, dtype, device):
    """One prompt a forward pass. Gives the tokens a second, and each text's states."""
    model = AutoModel.from_pretrained(folder, dtype=dtype).to(device)

    def encode(text):
        inputs = tokenizer(text, return_tensors="pt").to(device)
        return model(**inputs, use_cache=False).last_hidden_state[0].cpu()

    encode(texts[-1])
    started = time.perf_counter()
    states = list(map(encode, texts))
    return sum(map(len, states)) / (time.perf_counter() - started), states


def sentence_transformers_loop(folder, tokenizer, batches, dtype):
    """Each batch is one that it would form from the whole file, so it pads no more than there."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

    transformer = Transformer(
        str(folder),
        max_seq_length=4096,
        model_kwargs={"dtype": dtype},
        config_kwargs={"use_cache": False},
        # The texts are already rendered.
        processor_kwargs={"chat_template": None, "padding_side": "right"},
    )
    model = SentenceTransformer(modules=[transformer], device="cpu")

    def encode(texts):
        return model.encode(texts, batch_size=len(texts), output_value="token_embeddings")

    encode(batches[-1][:2])
    started = time.perf_counter()
    lengths = [len(states) for texts in batches for states in encode(texts)]
    seconds = time.perf_counter() - started
    expected = [len(ids) for texts in batches for ids in tokenizer(texts)["input_ids"]]
    if lengths != expected:
        raise RuntimeError("sentence-transformers encoded other tokens than tensorkiln")
    return sum(lengths) / seconds
