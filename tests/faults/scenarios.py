"""For each command that writes: its inputs, and how to read what it has published."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from tensorkiln import Cache, KilnError, ProbeDataset
from tensorkiln.checkpoints.hrm.demo import make_run
from tensorkiln.cli.main import main
from tensorkiln.probes.demo import write_demo_snapshots
from tensorkiln.probes.write import build as probe_build
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.write.build import Builder
from tensorkiln.vision.ming.demo import write_random_checkpoint
from tests import tiny
from tests.store import format1


@dataclass
class Scenario:
    before: Callable[[], object]
    """Publishes the older state in `out`."""
    command: list
    read: Callable[[], list[dict]]
    """The published tensors by name, once for each way of reading them."""
    unit_of_work: tuple[object, str] | None = None
    """A function that is called once for each unit."""
    ranks: bool = False
    from_nothing: bool = True
    """Whether the command can also start with no `out`."""
    heals: bool = False
    """Whether lost rows may come back one shard at a time, each under its old name."""
    units_in_flight: int = 2
    """In one process. A cache computes one while it writes another."""


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def read_cache(out):
    """Through `Cache` and through `index.json`. A row of a deleted shard is left out."""
    ours, theirs = {}, {}
    if (out / ".kiln/head.json").exists():
        cache = Cache(out, verify=True)
        for id in cache:
            with suppress(KilnError):
                ours[id] = cache.get(id)
    if (out / "index.json").exists():
        for id, name in json.loads((out / "index.json").read_text()).items():
            with suppress(FileNotFoundError), safe_open(out / name, "pt") as shard:
                theirs[id] = shard.get_tensor(id).clone()
    return [ours, theirs]


def embed_commands(folder, out):
    """The second removes most ids, edits some, adds some, and repeats texts."""
    model = tiny.make_model(folder / "model")
    old = {f"p{n}": f"a fox, number {n}" for n in range(16)}
    new = {f"p{n}": old[f"p{n}"] for n in range(0, 16, 3)} | {"p1": "an edit", "p2": "another"}
    new |= {f"q{n}": f"an owl, number {n % 18}" for n in range(24)}
    flags = ["--model", model, "--out", out, "--shard-size", 4, "--compute-dtype", "float32"]
    files = (tiny.write_prompts(folder / f"{len(rows)}.jsonl", rows) for rows in (old, new))
    return [["embed", *flags, "--prune", "--prompts", file] for file in files]


def embed(folder, out):
    old, new = embed_commands(folder, out)
    return Scenario(lambda: run(*old), new, lambda: read_cache(out), (Builder, "encode"), True)


def embed_media(folder, out):
    write_random_checkpoint(folder / "model")
    random = np.random.default_rng(0)
    for name, count in (("old", 4), ("new", 12)):
        (folder / name).mkdir()
        for number in range(count):
            pixels = random.integers(0, 256, (64, 64, 3), np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    shutil.copy(folder / "old/0.png", folder / "new/0.png")
    command = ["embed-media", "--model", folder / "model", "--out", out, "--shard-size", 2]
    command += ["--max-pixels", 4096, "--compute-dtype", "float32", "--media"]
    return Scenario(
        lambda: run(*command, folder / "old"),
        [*command, folder / "new"],
        lambda: read_cache(out),
        (Builder, "encode"),
        ranks=True,
    )


def gc(folder, out):
    old, new = embed_commands(folder, out)
    return Scenario(
        lambda: (run(*old), run(*new)),
        ["cache", "gc", out, "--grace-hours", 0],
        lambda: read_cache(out),
        from_nothing=False,
    )


def repair(folder, out):
    _, new = embed_commands(folder, out)

    def before():
        run(*new)
        for shard in sorted(out.glob("*.safetensors"))[::2]:
            shard.unlink()

    command = ["cache", "repair", out, "--compute-dtype", "float32"]
    return Scenario(
        before,
        command,
        lambda: read_cache(out),
        (Builder, "encode"),
        from_nothing=False,
        heals=True,
    )


def migrate(folder, out):
    """The first change to a cache that the first release left with a tag and dead rows."""
    command = format1.copy_of("tagged", folder)
    command[command.index("--out") + 1] = out
    with (folder / "tagged.jsonl").open("a") as file:
        file.writelines(json.dumps({"id": f"q{n}", "prompt": f"{n % 4}"}) + "\n" for n in range(6))

    def before():
        shutil.copytree(folder / "tagged", out)

    def read():
        assert len(Cache(out, "first", verify=True).batch(["p3", "long"])[0]) == 2
        return read_cache(out)

    return Scenario(before, command, read, (Builder, "encode"), True, from_nothing=False)


def merge(folder, out):
    """An update that adds, edits and removes, and so merges every layer of the tables."""
    command = ["embed", "--model", format1.MODEL, "--out", out, "--compute-dtype", "float32"]
    command += ["--prune", "--prompts", folder / "prompts"]

    def layers():
        return open_version(Folder(out), Folder(out).current()).table.layers

    def before():
        for count in (7, 4, 2):
            rows = {f"p{n}-{count}": f"a fox, {n} of {count}" for n in range(count)}
            tiny.write_prompts(folder / f"prompts/{count}.jsonl", rows)
            run(*command)
        assert len(layers()) == 3
        tiny.write_prompts(folder / "prompts/4.jsonl", {"p0-4": "an edit", "p9": "an owl"})

    def read():
        views = read_cache(out)
        assert len(layers()) == (1 if "p9" in views[0] else 3)
        return views

    return Scenario(before, command, read, (Builder, "encode"), True, from_nothing=False)


def probe(folder, out):
    command = ["probe", "--output-root", out, "--max-prompts", 2]
    for name, root in write_demo_snapshots(folder / "snapshots", prompts=2).items():
        command += [f"--{name}", root]

    def read():
        if not (out / "manifest.json").exists():
            return [{}]
        items = enumerate(ProbeDataset(out))
        return [{(at, role): one for at, item in items for role, one in item["features"].items()}]

    before = [*command, "--max-tokens", 100]
    work, in_flight = (probe_build, "normalise"), probe_build._ITEMS_IN_FLIGHT
    return Scenario(lambda: run(*before), command, read, work, units_in_flight=in_flight)


def convert(folder, out):
    make_run(folder / "run")
    command = ["convert", "--ckpt-path", folder / "run", "--out-dir", out, "--ckpt-epoch"]

    def read():
        if not out.exists():
            return [{}]
        listed = json.loads((out / "conversion.json").read_text())["files"]
        assert {path.name for path in out.iterdir()} == {"conversion.json", *listed}
        return [load_file(out / "model.safetensors")]

    return Scenario(lambda: run(*command, 1), [*command, 2], read)


SCENARIOS = {
    "embed": embed,
    "embed-media": embed_media,
    "probe": probe,
    "convert": convert,
    "gc": gc,
    "repair": repair,
    "migrate": migrate,
    "merge": merge,
}
