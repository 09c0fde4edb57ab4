"""`tensorkiln embed` on conversations, beside a sorted and batched transformers loop (Linux).

python -m benchmarks.conversations speed [--count 96] [--compute-dtype float32] [--top-logprobs 20]
python -m benchmarks.conversations memory [--tokens 8000]

The conversations are made of seeded random words, and share one system prompt. Each side runs as a
process of its own, in turns, and is timed whole: start, loading, tokenising and writing included.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [2, 15, 29]
WORDS = (
    "the a of and to in is you that it for on with as this order account please help send "
    "today price item number check new our can will when where return store open time"
)


def write_conversations(path, count, system_words, turn_words):
    draw, words = random.Random(0), WORDS.split()

    def message(role, length):
        return {"role": role, "content": " ".join(draw.choices(words, k=length))}

    system = message("system", system_words)
    with path.open("w") as file:
        for number in range(count):
            roles = ["user", "assistant"] * draw.randint(1, 3)
            turns = [message(role, draw.randint(*turn_words)) for role in roles]
            print(json.dumps({"id": number, "messages": [system, *turns]}), file=file)


def transformers_loop(options):
    """It finds no mask and checks nothing. Like tensorkiln, it skips the layer that is not used."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=options.compute_dtype)
    if not options.top_logprobs:
        model = model.model
        model.layers, model.norm = model.layers[: max(LAYERS)], torch.nn.Identity()
    rows = [json.loads(line) for line in options.file.read_text().splitlines()]
    ids = {row["id"]: tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in rows}
    order, tensors = sorted(ids, key=lambda id: len(ids[id])), {}
    for start in range(0, len(order), options.batch_size):
        batch = order[start : start + options.batch_size]
        inputs = tokenizer.pad({"input_ids": [ids[id] for id in batch]}, padding_side="right")
        with torch.inference_mode():
            # Pads on the right need no mask, and without one attention takes its fastest kernel.
            tokens = torch.tensor(inputs["input_ids"])
            output = model(tokens, use_cache=False, output_hidden_states=True)
            found = {"": torch.cat([output.hidden_states[n] for n in LAYERS], -1).bfloat16()}
            if options.top_logprobs:
                top = output.logits.float().log_softmax(-1).topk(options.top_logprobs)
                found |= {" values": top.values, " ids": top.indices}
        for name, tensor in found.items():
            for id, own in zip(batch, tensor, strict=True):
                tensors[f"{id}{name}"] = own[: len(ids[id])].clone()
    save_file(tensors, options.file.with_suffix(".safetensors"))


def measured(*arguments):
    """The wall seconds, the CPU seconds and the peak megabytes of one process."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert not status, log.read()
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 977


def both_sides(options, file, cache, batch_size):
    flags = ["--compute-dtype", options.compute_dtype]
    flags += ["--top-logprobs", options.top_logprobs] if options.top_logprobs else []
    embed = ["-m", "tensorkiln", "embed", "--model", MODEL, "--prompts", file, "--out", cache]
    loop = ["-m", "benchmarks.conversations", "loop", "--file", file, "--batch-size", batch_size]
    found = {
        "tensorkiln": measured(*embed, *flags, "--layer", *LAYERS, "--max-length", options.tokens),
        "loop": measured(*loop, *flags),
    }
    for name, (wall, cpu, megabytes) in found.items():
        print(f"{name:12}{wall:7.1f} s {cpu:7.1f} s of CPU {megabytes:7,.0f} MB", flush=True)
    return found


def describe_result(file, cache):
    """After all runs: a child's peak memory starts from that of its parent."""
    from safetensors.torch import load_file

    from benchmarks.machine import describe
    from tensorkiln import Cache

    ours, theirs = Cache(cache), load_file(file.with_suffix(".safetensors"))
    pairs = ((ours[id].float(), theirs[id][: len(ours[id])].float()) for id in ours)
    error = max(float(((a - b).norm(dim=-1) / b.norm(dim=-1)).mean()) for a, b in pairs)
    print(
        f"{len(ours)} conversations, {ours.lengths.sum():,} tokens; the sides differ by {error:.2%}"
    )
    print(describe())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "loop"])
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--system-words", type=int, default=300)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--compute-dtype", default="float32")
    parser.add_argument("--top-logprobs", type=int)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--file", type=Path, help="for the loop's own process")
    options = parser.parse_args()
    if options.what == "loop":
        transformers_loop(options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        file, cache = Path(scratch, "chats.jsonl"), Path(scratch, "0")
        if options.what == "memory":
            half = (options.tokens - 20) // 4 - 5  # the seed gives four turns
            write_conversations(file, 1, 15, (half, half))
            both_sides(options, file, cache, 1)
        else:
            write_conversations(file, options.count, options.system_words, (10, 70))
            rounds = [
                both_sides(options, file, Path(scratch, str(number)), options.batch_size)
                for number in range(options.repeats)
            ]
            for at, clock in enumerate(("wall", "CPU")):
                ratio = statistics.median(one["loop"][at] / one["tensorkiln"][at] for one in rounds)
                print(f"{ratio:.2f} times as fast, by {clock} time")
        describe_result(file, cache)


if __name__ == "__main__":
    main()
