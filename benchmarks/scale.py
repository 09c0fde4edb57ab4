"""How a prompt cache behaves at 100,000 and 1,000,000 prompts.

python -m benchmarks.scale build FOLDER      # slow: encodes everything once
python -m benchmarks.scale measure FOLDER

The model is one tiny layer, so the figures are the store's own. Every figure comes from a fresh
process that may open 1,024 files.
"""

import argparse
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROWS_A_FILE = 10_000
WORDS = [f"w{number:04d}" for number in range(2000)]
READS = 2000


def write_model(folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate(["<pad>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes)
    transformers.LlamaModel(config).save_pretrained(folder)


def write_prompts(path, count):
    """Of 10 to 30 words, 120 characters on average."""
    chance = random.Random(path.name)
    with path.open("w") as file:
        for row in range(count):
            text = " ".join(chance.choices(WORDS, k=chance.randint(10, 30)))
            file.write(json.dumps({"id": f"{path.stem}-{row:05d}", "prompt": text}) + "\n")


def run(*arguments):
    """The JSON that a Python process prints, with its seconds and its peak resident memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    seconds = time.perf_counter() - started
    return json.loads(output) | {"wall": seconds, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def embed(folder):
    paths = ["--model", folder.parent / "model", "--prompts", folder / "prompts"]
    flags = ["--out", folder / "cache", "--fast-path", "padded", "--token-budget", 16_384]
    return run("-m", "tensorkiln", "embed", *paths, *flags, "--prune", "--json")


def build(folder, rows):
    (folder / "prompts").mkdir(parents=True)
    for part in range(rows // ROWS_A_FILE):
        write_prompts(folder / "prompts" / f"part-{part:03d}.jsonl", ROWS_A_FILE)
    first = embed(folder)
    print(f"{rows:,}: first run {first['wall']:.0f} s, {first['peak_gb']:.2f} GB", flush=True)


def measure(folder, rows):
    embed(folder)
    idle = [embed(folder) for _ in range(3)]
    assert not any(result["shards"] for result in idle)
    parsed = {path: path.stat().st_mtime_ns for path in folder.glob("cache/.kiln/prompts/*")}
    write_prompts(folder / "prompts" / f"new-{time.time_ns()}.jsonl", 100)
    added = embed(folder)
    assert added["encoded"] == 100
    # Each large file's parse result would have been written anew. The small ones share one.
    kept = [path for path, at in parsed.items() if path.exists() and path.stat().st_mtime_ns == at]
    assert len(kept) == rows // ROWS_A_FILE
    read = run("-m", "benchmarks.scale", "read", folder / "cache")
    print(f"{rows:,} prompts in {added['total_shards']:,} shards")
    print(f"  nothing changed: {statistics.median(one['wall'] for one in idle):.2f} s")
    print(f"  100 prompts added: {added['wall']:.1f} s, {added['peak_gb']:.2f} GB")
    print(f"  open: {read['open_ms']:.1f} ms; a worker's memory: {read['private_mb']:.1f} MB")
    print(f"  random reads/s: {read['rates']}", flush=True)


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def read(folder):
    import functools

    import torch
    from safetensors import safe_open

    from tensorkiln import Cache

    files = len(list(folder.parent.glob("prompts/part-*")))
    chance = random.Random(0)
    ids = [
        f"part-{chance.randrange(files):03d}-{chance.randrange(ROWS_A_FILE):05d}"
        for _ in range(READS)
    ]
    before, started = private_bytes(), time.perf_counter()
    cache = Cache(folder)
    open_ms = 1000 * (time.perf_counter() - started)
    for id in ids:
        cache.get(id)
    private_mb = (private_bytes() - before) / 1e6

    index = json.loads((folder / "index.json").read_text())
    opened = functools.lru_cache(900)(lambda name: safe_open(folder / name, "pt"))
    readers = {
        "Cache": cache.get,
        "Cache, verify=True": Cache(folder, verify=True).get,
        "safe_open": lambda id: safe_open(folder / index[id], "pt").get_tensor(id),
        "safe_open, 900 kept open": lambda id: opened(index[id]).get_tensor(id),
    }
    rates = {}
    for name, get in readers.items():
        assert all(torch.equal(get(id), cache.get(id)) for id in ids)
        started = time.perf_counter()
        for id in ids:
            get(id)
        rates[name] = round(READS / (time.perf_counter() - started))
    print(json.dumps({"open_ms": open_ms, "private_mb": private_mb, "rates": rates}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["build", "measure", "read", "model"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    if options.step == "read":
        read(options.folder)
    elif options.step == "model":
        write_model(options.folder)
    else:
        # A child's peak memory starts at its parent's, so this process imports torch last.
        if not (options.folder / "model").exists():
            command = [sys.executable, "-m", "benchmarks.scale", "model", options.folder / "model"]
            subprocess.run(command, check=True)
        for rows in options.rows:
            (build if options.step == "build" else measure)(options.folder / str(rows), rows)
        from benchmarks.machine import describe

        print(describe())
