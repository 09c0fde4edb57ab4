"""Which layers of a language model know whether a sentence's subject is plural?

    python examples/linear_probe.py study

It records every layer's state at the last token of phrases such as "The keys near the door", makes
a probe dataset, and fits a linear probe for each layer. The last token is never the subject, so
the embeddings cannot know the answer: attention has to carry it there. As a control, each probe is
also fitted to shuffled labels, and should then do no better than chance.

It writes `accuracy.png` and `accuracy.json`. Started again, it records only what is missing.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModel, AutoTokenizer

from tensorkiln import ProbeDataset, Recorder

NOUNS = "key door book lamp road farmer teacher car tree window river letter bird".split()  # noqa: SIM905
LINKS = ["near the", "behind the", "next to the", "in front of the", "far from the old"]
SHUFFLES = 20


def phrases(count):
    """Each with whether its subject is plural. The last noun's number says nothing about that."""
    every = [
        (f"The {subject}{ending} {link} {other}{other_ending}", bool(ending))
        for subject, other in itertools.permutations(NOUNS, 2)
        for link, ending, other_ending in itertools.product(LINKS, ["", "s"], ["", "s"])
    ]
    random.Random(0).shuffle(every)
    return every[:count]


def record(name, texts, folder):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    layers = {"embeddings": model.get_input_embeddings()}
    layers |= {f"layer {number}": layer for number, layer in enumerate(model.layers)}
    recorder = Recorder(folder, layers, last_tokens=1, variant=name)
    done = recorder.done()
    for prompt_id, text in enumerate(texts):
        if prompt_id not in done:
            with recorder.prompt(prompt_id, text), torch.inference_mode():
                model(**tokenizer(text, return_tensors="pt"))


def states_and_labels(dataset, is_plural):
    items = list(dataset)
    states = {
        role: torch.stack([item["features"][role][0, 0, -1] for item in items]).double()
        for role in dataset.roles
    }
    return states, torch.tensor([is_plural[item["prompt"]] for item in items])


def accuracies(train, labels, test, test_labels):
    """Of a ridge regression for each column of `labels`, scaled by the training prompts alone."""
    mean, scale = train.mean(0), train.std(0) + 1e-6
    train, test = (train - mean) / scale, (test - mean) / scale
    targets = labels.double() * 2 - 1
    # In the dual form, since there are fewer prompts than dimensions.
    gram = train @ train.T + 0.1 * train.shape[1] * torch.eye(len(train))
    weights = train.T @ torch.linalg.solve(gram, targets - targets.mean(0))
    guesses = test @ weights + targets.mean(0) > 0
    return (guesses == test_labels[:, None]).double().mean(0)


def plot(results, path):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for key, label in [("probe", "true labels"), ("control", "shuffled labels")]:
        axes.plot(list(results), [one[key] for one in results.values()], marker="o", label=label)
    axes.set(ylabel="accuracy on held-out prompts", ylim=(0, 1.02), title="Is the subject plural?")
    axes.tick_params(axis="x", rotation=90)
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the snapshots, the dataset and the plot")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one with `layers`")
    parser.add_argument("--prompts", type=int, default=300)
    options = parser.parse_args()
    snapshots, probes = options.folder / "snapshots", options.folder / "probes"

    is_plural = dict(phrases(options.prompts))
    record(options.model, list(is_plural), snapshots)
    command = ["probe", "--recorded", snapshots, "--out", probes, f"--max-prompts={len(is_plural)}"]
    if status := subprocess.call([sys.executable, "-m", "tensorkiln", *command]):
        sys.exit(status)

    train, test = ProbeDataset(probes).split(0.3)
    train_states, labels = states_and_labels(train, is_plural)
    test_states, test_labels = states_and_labels(test, is_plural)
    torch.manual_seed(0)
    shuffled = [labels[torch.randperm(len(labels))] for _ in range(SHUFFLES)]
    columns = torch.stack([labels, *shuffled], dim=1)
    results = {}
    for role in train.roles:
        found = accuracies(train_states[role], columns, test_states[role], test_labels)
        results[role] = {"probe": found[0].item(), "control": found[1:].mean().item()}
        print(f"{role:>10}: {found[0]:.2f}, and {found[1:].mean():.2f} with shuffled labels")
    (options.folder / "accuracy.json").write_text(json.dumps(results, indent=2) + "\n")
    plot(results, options.folder / "accuracy.png")


if __name__ == "__main__":
    main()
