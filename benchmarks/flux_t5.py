"""Time `embed --recipe flux-t5`, which pads to 512 tokens, against diffusers' `encode_prompt`."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from diffusers import FluxPipeline
from diffusers.utils import logging
from transformers import AutoTokenizer, T5EncoderModel

from benchmarks.embed import choose, read_prompts, run_in_turns, write_prompts
from benchmarks.machine import describe
from tensorkiln import Cache
from tensorkiln.compute.agreement import token_error
from tests.text.pipelines import PARTS

BATCH_SIZES = (4, 16)


@torch.inference_mode()
def main(options, folder):
    parts = PARTS["FluxPipeline"]()  # its CLIP is tiny, and so takes none of the time
    parts["text_encoder_2"] = T5EncoderModel.from_pretrained(options.model, dtype=torch.float32)
    parts["tokenizer_2"] = AutoTokenizer.from_pretrained(options.model)
    pipeline = FluxPipeline(vae=None, transformer=None, scheduler=None, **parts)
    pipeline.save_pretrained(folder / "pipeline")
    texts = list(dict.fromkeys(choose(read_prompts(options.prompts), options.count)))
    flags = ["--model", folder / "pipeline", "--recipe", "flux-t5", "--compute-dtype", "float32"]
    flags += ["--prompts", write_prompts(folder / "prompts.jsonl", texts)]
    print(describe())
    result, other = run_in_turns(flags, folder, 1, options.beside)
    ours = result["encoded"] / result["encode_seconds"]

    def report(name, rate):
        print(f"{name:32}{rate:6.2f} prompts/s {ours / rate:6.2f}x", flush=True)

    report(f"tensorkiln, {result['encoder']['path']} path", ours)
    if other:
        report(str(options.beside), other["encoded"] / other["encode_seconds"])
    logging.set_verbosity_error()  # it would print each prompt that the tiny CLIP cuts
    pipeline.encode_prompt(texts[0])
    for size in BATCH_SIZES:
        sample, started = texts[: 2 * max(BATCH_SIZES)], time.perf_counter()
        batches = [sample[at : at + size] for at in range(0, len(sample), size)]
        states = torch.cat([pipeline.encode_prompt(batch)[0] for batch in batches])
        report(f"encode_prompt, batches of {size}", len(sample) / (time.perf_counter() - started))
    error = max(map(token_error, map(Cache(folder / "cache").by_prompt, sample), states))
    print(f"largest error of a token against diffusers: {error:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--beside", type=Path, help="another checkout")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
