"""The peak memory of `tensorkiln embed` on very long texts, of which 77 tokens are kept (Linux).

python -m benchmarks.long_texts

The model is tiny and random, so the figures show the texts' share. The tokenizer is SmolLM2's.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.machine import describe

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = (
    "import sys; from tensorkiln.cli.main import main; assert not main(sys.argv[1:]); "
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
)
WORDS = ["a ", "red ", "fox ", "runs ", "through ", "deep ", "snow, ", "at ", "dawn. "]
CHINESE = list("一只红色的狐狸在雪地里奔跑")
CASES = {
    "one short prompt": (1, 20, WORDS),
    "one prompt of 15.6 MB": (1, 15_600_000, WORDS),
    "the same without spaces, in Chinese": (1, 5_200_000, CHINESE),
    "200 texts of 240 kB": (200, 240_000, WORDS),
}


def make_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaModel(config).save_pretrained(folder)


def write_texts(path, count, characters, pieces):
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            text = "".join(random.Random(number).choices(pieces, k=characters))[:characters]
            print(json.dumps({"id": number, "prompt": text}, ensure_ascii=False), file=file)


def main(folder):
    make_model(folder / "model")
    print(describe())
    for number, (name, case) in enumerate(CASES.items()):
        write_texts(prompts := folder / f"{number}.jsonl", *case)
        flags = ["--model", folder / "model", "--prompts", prompts, "--out", folder / str(number)]
        command = [sys.executable, "-c", EMBED, "embed", *flags, "--max-length", "77"]
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        megabytes = int(done.stdout.split()[-1]) * 1024 / 1e6
        print(f"{name:38}{megabytes:6,.0f} MB {time.perf_counter() - started:6.1f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
