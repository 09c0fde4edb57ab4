"""How a prompt cache behaves at 100,000, a million and ten million prompts.

python -m benchmarks.scale build FOLDER [--rows N ...]      # slow: stores everything once
python -m benchmarks.scale measure FOLDER [--rows N ...]

The model is one tiny layer, so the figures are the store's own. Past a million rows, `build` runs
the real command with stand-ins for the tokenizer and the forward pass. Every figure comes from a
fresh process that may open 1,024 files. `--code DIR` measures another checkout.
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
MOST_REALLY_ENCODED = 1_000_000
WORDS = [f"w{number:04d}" for number in range(2000)]
READS = 20_000
UPDATES = 64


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


def write_prompts(path, ids):
    """Of 10 to 30 words, 120 characters on average."""
    chance = random.Random(path.name)
    with path.open("w") as file:
        for id in ids:
            text = " ".join(chance.choices(WORDS, k=chance.randint(10, 30)))
            file.write(json.dumps({"id": id, "prompt": text}) + "\n")


def some_ids(folder, count, seed):
    files, chance = int(folder.name) // ROWS_A_FILE, random.Random(seed)
    places = (divmod(row, ROWS_A_FILE) for row in chance.sample(range(files * ROWS_A_FILE), count))
    return [f"part-{part:03d}-{row:05d}" for part, row in places]


def add_file(folder):
    """Of 100 prompts, with ids spread over the whole range."""
    name = f"new-{len(list(folder.glob('prompts/new-*')))}"
    ids = [f"{id}-{name}" for id in some_ids(folder, 100, name)]
    write_prompts(folder / "prompts" / f"{name}.jsonl", ids)


def run(*arguments):
    """The JSON that a Python process prints last, with its seconds and peak resident memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-P", *map(str, arguments)], stdout=subprocess.PIPE)
    output = process.stdout.read().splitlines()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    seconds = time.perf_counter() - started
    return json.loads(output[-1]) | {"wall": seconds, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def command(folder):
    paths = ["--model", folder.parent / "model", "--prompts", folder / "prompts"]
    flags = ["--out", folder / "cache", "--fast-path", "padded", "--token-budget", 16_384]
    return list(map(str, ["embed", *paths, *flags, "--prune", "--skip-index", "--json"]))


def embed(folder):
    return run("-m", "tensorkiln", *command(folder))


def build(folder):
    (folder / "prompts").mkdir(parents=True)
    for part in range(int(folder.name) // ROWS_A_FILE):
        ids = (f"part-{part:03d}-{row:05d}" for row in range(ROWS_A_FILE))
        write_prompts(folder / "prompts" / f"part-{part:03d}.jsonl", ids)
    real = int(folder.name) <= MOST_REALLY_ENCODED
    first = embed(folder) if real else run(__file__, "shortcut", folder)
    print(f"{first['prompts']:,}: first run {first['wall']:.0f} s, {first['peak_gb']:.2f} GB")


def shortcut(folder):
    """The model is loaded, but a word is a token, and each row gets the same random states."""
    import torch

    from tensorkiln.cli.main import main
    from tensorkiln.store.pipeline import Measure
    from tensorkiln.text import pipeline
    from tensorkiln.text.encoder import TextEncoder

    pipeline.measure = lambda *given: (Measure(len(row.source.split())) for row in given[-1])
    states = torch.randn(64, 32).bfloat16()
    TextEncoder.encode = lambda _, rows, advance: [states[: row.length] for row in rows]
    TextEncoder.check = lambda *_: None
    start = TextEncoder.__init__

    def start_then_skip_tokenising(encoder, *arguments):
        start(encoder, *arguments)
        encoder.prepare = lambda rows: rows

    TextEncoder.__init__ = start_then_skip_tokenising
    sys.exit(main(command(folder)))


def measure(folder, other_code):
    def reads(when):
        found = run(__file__, "read", folder)
        print(f"  {when}: open and first read {found.pop('open_ms'):.1f} ms", end="; ")
        print(f"a worker's memory {found['private_mb']:.0f} MB; reads/s {found['rates']}")

    embed(folder)
    idle = [embed(folder) for _ in range(5)]
    assert not any(result["shards"] for result in idle)
    print(f"{idle[0]['prompts']:,} prompts in {idle[0]['total_shards']:,} shards")
    print(f"  nothing changed: {statistics.median(one['wall'] for one in idle):.2f} s")
    reads("as built")
    added = []
    for _ in range(3):
        add_file(folder)
        added.append(embed(folder))
        assert added[-1]["encoded"] == 100
    wall, peak = (statistics.median(one[name] for one in added) for name in ("wall", "peak_gb"))
    print(f"  100 prompts added: {wall:.1f} s, {peak:.2f} GB", flush=True)
    count = 1 if other_code else UPDATES - len(added) - 1  # so the most layers
    written = run(__file__, "updates", folder, "--updates", count)["mb"]
    print(f"  written by each of {count} more: {statistics.mean(written):.2f} MB", end=", ")
    print(f"at most {max(written):.2f}")
    reads("after those")


def counter(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def updates(folder, count):
    """All bytes that the process writes, temporary files included."""
    from tensorkiln.cli.main import main

    written = []
    for _ in range(count):
        add_file(folder)
        before = counter("io", "wchar")
        assert main(command(folder)) == 0
        written.append((counter("io", "wchar") - before) / 1e6)
    print(json.dumps({"mb": written}))


def read(folder):
    """Each id is read once by each reader, so nothing that a reader keeps by id can help it."""
    from tensorkiln import Cache

    ids = some_ids(folder, READS, 0)
    before, started = counter("status", "RssAnon"), time.perf_counter()
    cache = Cache(folder / "cache")
    cache.get(ids[0])
    open_ms = 1000 * (time.perf_counter() - started)
    for id in ids:  # this also warms the page cache
        cache.get(id)
    private_mb = (counter("status", "RssAnon") - before) * 1024 / 1e6
    rates = {"default": [], "verify=False": []}
    for _ in range(5):
        for name, options in (("default", {}), ("verify=False", {"verify": False})):
            started, get = time.perf_counter(), Cache(folder / "cache", **options).get
            for id in ids:
                get(id)
            rates[name].append(round(READS / (time.perf_counter() - started)))
    rates = {name: statistics.median(found) for name, found in rates.items()}
    print(json.dumps({"open_ms": open_ms, "private_mb": private_mb, "rates": rates}))


if __name__ == "__main__":
    steps = {"model": write_model, "shortcut": shortcut, "read": read}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["build", "measure", "updates", *steps])
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--code", type=Path)
    parser.add_argument("--updates", type=int)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    if options.step in steps:
        steps[options.step](options.folder)
    elif options.step == "updates":
        updates(options.folder, options.updates)
    else:
        if options.code:
            os.environ["PYTHONPATH"] = str(options.code.absolute())
        # A child's peak memory starts at its parent's, so this process imports torch last.
        if not (options.folder / "model").exists():
            subprocess.run(
                [sys.executable, "-P", __file__, "model", options.folder / "model"], check=True
            )
        for rows in options.rows:
            if options.step == "build":
                build(options.folder / str(rows))
            else:
                measure(options.folder / str(rows), options.code)
        from benchmarks.machine import describe

        print(describe())
