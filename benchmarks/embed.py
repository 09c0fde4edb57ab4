"""Time `tensorkiln embed` against the plain loop and sentence-transformers, on the same tokens.

python -m benchmarks.embed PartiPrompts.tsv
python -m benchmarks.embed dpg_bench.jsonl --template none --count 250
python -m benchmarks.embed PartiPrompts.tsv --model random-qwen3.5-small
python -m benchmarks.embed PartiPrompts.tsv --model random-qwen3.5-9b --device cuda --count 50000
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks import embed_baselines as baselines
from benchmarks.machine import describe, matmul_rates, usual_dtype
from benchmarks.random_models import SHAPES, make_model
from tensorkiln import Cache
from tensorkiln.compute.agreement import token_error
from tensorkiln.sources.prompts.parse import Kind, parse
from tensorkiln.sources.prompts.settings import PromptSettings, find_prompt_files
from tensorkiln.text.forward.batching import packs
from tensorkiln.text.recipes.named import RECIPES

BATCH_SIZES = (8, 32)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("prompts", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or {', '.join(SHAPES)}")
    add("--template", choices=["chat", "none", "qwen-image"], default="chat")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--compute-dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU only")
    add("--count", type=int, help="a seeded sample; past the file's size, copies with mixed words")
    add("--plain-count", type=int, default=24, help="prompts for each plain loop")
    add("--batched-count", type=int, default=192, help="prompts for sentence-transformers, or 0")
    add("--beside", type=Path, help="another checkout, whose command runs in turn with this one's")
    add("--rounds", type=int, default=1, help="runs of each command; the median counts")
    add("--folder", type=Path, help="where to write; default: the temporary folder")
    return parser.parse_args()


def choose(texts, count):
    generator, chosen = random.Random(0), list(texts)
    while len(chosen) < count:
        words = texts[len(chosen) % len(texts)].split()
        chosen.append(" ".join(generator.sample(words, len(words))))
    return generator.sample(chosen, count)


def render(text, template, tokenizer):
    if template == "chat":
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=True,
        )
    return text if template == "none" else RECIPES[template].fields["template"].format(text)


def run_embed(flags, out, checkout=None):
    """The `--json` result of the real command, in a new process."""
    command = [sys.executable, "-P", "-m", "tensorkiln", "embed", "--json", *flags, "--out", out]
    paths = [str(checkout or Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return json.loads(subprocess.check_output(list(map(str, command)), env=environment))


def run_in_turns(flags, folder, rounds, beside):
    """The median run of this checkout, which leaves `folder/cache`, and that of the other."""
    results = {name: [] for name in ([beside, None] if beside else [None])}
    for checkout in list(results) * rounds:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        results[checkout].append(run_embed(flags, folder / "cache", checkout))
    for checkout, runs in results.items():
        runs.sort(key=lambda run: run["encode_seconds"])
        seconds = ", ".join(f"{run['encode_seconds']:.1f}" for run in runs)
        print(f"encode_seconds of {checkout or 'this checkout'}: {seconds}", flush=True)
    return results[None][rounds // 2], beside and results[beside][rounds // 2]


def write_prompts(path, texts):
    rows = (json.dumps({"id": number, "prompt": text}) for number, text in enumerate(texts))
    path.write_text("\n".join(rows))
    return path


def read_prompts(path):
    settings = PromptSettings(prompts=[path])
    files = find_prompt_files(settings).main
    found = (one for file in files for one in parse(file, settings, override=False))
    return [text for kind, *_, text in found if kind < Kind.NOTICE]


def flop_a_token(model):
    """Of the linear layers alone."""
    with torch.device("meta"):
        layers = AutoModel.from_config(AutoConfig.from_pretrained(model)).modules()
    return 2 * sum(one.weight.numel() for one in layers if isinstance(one, torch.nn.Linear))


def main(options, folder):
    in_file = read_prompts(options.prompts)
    texts = list(dict.fromkeys(choose(in_file, options.count or len(in_file))))
    model, device = options.model, options.device
    if model in SHAPES:
        model = make_model(folder / "model", model, in_file, device)
        torch.cuda.empty_cache()
    tokenizer = AutoTokenizer.from_pretrained(model)
    rendered = {text: render(text, options.template, tokenizer) for text in {*texts, *in_file}}
    sequences = tokenizer([rendered[text] for text in texts])["input_ids"]
    tokens = sum(map(len, sequences))
    distinct = next(packs(dict(enumerate(sequences)), tokens)).tokens.size
    print(f"{describe(device)}\n{options.model}, {options.prompts.name}, {options.template}")
    print(f"{len(texts):,} prompts, {tokens:,} tokens, {distinct:,} distinct prefixes", flush=True)

    dtype = options.compute_dtype or usual_dtype(device)
    peaks = matmul_rates(device, dtype)
    flags = ["--model", model, "--prompts", write_prompts(folder / "prompts.jsonl", texts)]
    flags += ["--recipe" if options.template in RECIPES else "--template", options.template]
    flags += ["--device", device, "--compute-dtype", dtype]
    result, other = run_in_turns(flags, folder, options.rounds, options.beside)
    started = time.perf_counter()
    if run_embed(flags, folder / "cache")["encoded"]:
        raise RuntimeError("the second run encoded prompts again")
    idle_seconds = time.perf_counter() - started
    ours = tokens / result["encode_seconds"]
    peaks = {name: max(rate, peaks[name]) for name, rate in matmul_rates(device, dtype).items()}

    def report(name, rate):
        speed = f"{rate * len(texts) / tokens:9.1f} prompts/s {rate:9.0f} tokens/s"
        print(f"{name:48}{speed} {ours / rate:6.2f}x", flush=True)

    encoder = result["encoder"]
    report(f"tensorkiln, {encoder['compute_dtype']}, {encoder['path']} path", ours)
    if other:
        report(
            f"{options.beside}, {other['encoder']['path']} path", tokens / other["encode_seconds"]
        )
    by_length = sorted(texts, key=len, reverse=True)
    sample = [by_length[at] for [at] in baselines.spread(len(texts), options.plain_count)]
    inputs = [rendered[text] for text in sample]
    plain = {}
    for name in ("bfloat16", "float32"):
        rate, plain[name] = baselines.plain_loop(model, tokenizer, inputs, name, device)
        report(f"plain loop, {name}, {len(sample)} prompts", rate)
    if device == "cpu" and options.batched_count:
        by_length = sorted((rendered[text] for text in in_file), key=len, reverse=True)
        for size in BATCH_SIZES:
            places = baselines.spread(len(by_length), options.batched_count, size)
            batches = [[by_length[at] for at in batch] for batch in places]
            rate = baselines.sentence_transformers_loop(model, tokenizer, batches, dtype)
            report(f"sentence-transformers, {len(batches)} batches of {size}", rate)

    cache, recipe = Cache(folder / "cache"), RECIPES.get(options.template)
    dropped = recipe and recipe.fields.get("drop_tokens")
    exact, rounded = ([one[dropped:] for one in plain[name]] for name in ("float32", "bfloat16"))

    def largest_error(states):
        return max(token_error(one, other) for one, other in zip(states, exact, strict=True))

    error = largest_error(map(cache.by_prompt, sample))
    useful = distinct * flop_a_token(model) / result["encode_seconds"]
    print(f"largest error of a token against the plain loop in float32: {error:.2%}")
    print(f"the same error of the plain loop in bfloat16: {largest_error(rounded):.2%}")
    print("peak, GFLOP/s:", ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in peaks.items()))
    print(f"share of the best, counting each prefix once: {useful / max(peaks.values()):.0%}")
    print(f"encode_seconds {result['encode_seconds']:.1f} of {result['seconds']:.1f}")
    print(f"nothing changed, whole process: {idle_seconds:.2f} s")


if __name__ == "__main__":
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        main(arguments, Path(scratch))
