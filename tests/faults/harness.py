"""Kill the real commands at seeded moments, and check what they leave.

python -m tests.faults.harness SCENARIO=KILLS ... [--seed N] [--also SIGTERM SIGINT]

Every process, torchrun and its ranks included, is forked from this one, which has done the imports.
With `@bucket` after its name, a cache's scenario runs on MinIO.
It prints one JSON object a kill, and stops at the first broken promise.
"""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed import run as torchrun

from tests.buckets import servers
from tests.faults import scenarios, victim

TORCHRUN = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
TARGETS = ["process", "one rank", "process", "all ranks", "process", "launcher"]
_PATIENCE_SECONDS = 300


class Trials:
    def __init__(self, name, folder):
        self.name, self.notes, self.old = name, folder / "notes", folder / "before"
        self.outputs = folder / "outputs"
        self.outputs.mkdir()
        with (folder / "log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
            self.scenario = scenarios.SCENARIOS[name](folder, self.outputs / "out")
            self.scenario.before()
            shutil.copytree(self.outputs, self.old)
            self.older = self.scenario.read()[0]
            self.older = {name: tensor.clone() for name, tensor in self.older.items()}
            scenarios.run(*self.scenario.command)
            self.newer = {name: one.clone() for name, one in self.scenario.read()[0].items()}
        self.undisturbed = {}

    def command(self):
        return list(map(str, self.scenario.command))

    def reset(self, from_nothing):
        shutil.rmtree(self.outputs)
        self.outputs.mkdir() if from_nothing else shutil.copytree(self.old, self.outputs)

    def launch(self, ranks=False, **aim):
        """Returns once the command and all its ranks are gone: its status, output and units."""
        shutil.rmtree(self.notes, ignore_errors=True)
        self.notes.mkdir()
        aim = {"notes": str(self.notes), "folder": str(self.outputs), "change": None} | aim
        sys.stdout.flush()
        process = multiprocessing.get_context("fork").Process(target=self._child, args=(ranks, aim))
        process.start()
        process.join(_PATIENCE_SECONDS)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (left := [path for path in self.notes.glob("*.pid") if is_alive(path.stem)]) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.02)
        output, status = (self.notes / "output").read_text(), process.exitcode
        process.kill()
        for path in left:
            os.kill(int(path.stem), signal.SIGKILL)
        assert status is not None, f"it hangs:\n{output}"
        assert not left, f"a rank outlived its launcher:\n{output}"
        return status, output, len(list(self.notes.glob("*.unit")))

    def _child(self, ranks, aim):
        output = os.open(self.notes / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1), os.dup2(output, 2)
        os.environ["FAULT_AIM"] = json.dumps(aim)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.scenario.unit_of_work:
            work = getattr(*self.scenario.unit_of_work)

            def counted(*arguments):
                os.close(tempfile.mkstemp(".unit", dir=self.notes)[0])
                return work(*arguments)

            patch.object(*self.scenario.unit_of_work, counted).start()
        sys.argv = [victim.__file__, *self.command()]
        if ranks:
            torchrun.main([*TORCHRUN, f"--log-dir={self.notes}", *sys.argv])
        else:
            runpy.run_path(victim.__file__, run_name="__main__")

    def kill(self, chance, target, number):
        """One trial. None if the command ended before its moment came."""
        from_nothing = self.scenario.from_nothing and chance.random() < 0.3
        if from_nothing not in self.undisturbed:
            self.reset(from_nothing)
            status, output, units = self.launch()
            assert status == 0, output
            self.undisturbed[from_nothing] = (self.notes / "changes").stat().st_size, units
        changes, needed = self.undisturbed[from_nothing]
        ranks = 1 if target == "process" else 2
        aim = {"target": target, "signal": number, "change": chance.randint(1, changes)}
        aim["delay"] = chance.choice([0, 0.02]) * chance.random() * (number == signal.SIGKILL)
        self.reset(from_nothing)
        status, output, started = self.launch(ranks > 1, **aim)
        if status == 0 or not (self.notes / "fired").exists():
            assert status == 0, output
            return None
        seconds = time.time() - (self.notes / "fired").stat().st_mtime
        trial = f"{self.name}, from nothing: {from_nothing}, {aim}:\n{output}"
        if number != signal.SIGKILL and target == "process":
            assert status == 128 + number, trial
            assert "resume" in output, trial
            assert "Traceback" not in output, trial

        older, views = {} if from_nothing else self.older, self.scenario.read()
        for view in views:
            back = view.keys() - older.keys() if self.scenario.heals else ()
            healed = older | {name: self.newer[name] for name in back}
            assert same(view, healed) or same(view, self.newer), trial
        left = "old" if same(views[0], older) else "new"
        status, output, again = self.launch()
        trial += f"\nThe next run:\n{output}"
        assert status == 0, trial
        assert "Waiting for" not in output, trial
        assert all(same(view, self.newer) for view in self.scenario.read()), trial
        repeated = started + again - needed
        assert repeated <= self.scenario.units_in_flight * ranks, trial
        facts = {"left": left, "repeated": repeated, "seconds_to_stop": round(seconds, 2)}
        return {"target": target, "change": aim["change"], **facts}


class BucketTrials(Trials):
    """The command works in a bucket, and the folder mirrors that through a client of its own."""

    def __init__(self, name, folder, port):
        super().__init__(name, folder)
        os.environ.update(servers.variables(port))
        self.s3, self.count = servers.client(port), 0

    def command(self):
        url = f"s3://kiln/{self.count}"
        return [word.replace(str(self.outputs), url) for word in super().command()]

    def reset(self, from_nothing):
        super().reset(from_nothing)
        self.count += 1
        for path in sorted(filter(Path.is_file, self.outputs.rglob("*")), key=os.path.getmtime):
            key = f"{self.count}/{path.relative_to(self.outputs)}"
            self.s3.put_object(Bucket="kiln", Key=key, Body=path.read_bytes())

    def launch(self, ranks=False, **aim):
        result = super().launch(ranks, **aim)
        super().reset(from_nothing=True)
        for entry in self.s3.list_objects_v2(Bucket="kiln", Prefix=f"{self.count}/").get(
            "Contents", ()
        ):
            path = self.outputs / entry["Key"].partition("/")[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.s3.get_object(Bucket="kiln", Key=entry["Key"])["Body"].read())
        assert not self.s3.list_multipart_uploads(Bucket="kiln").get("Uploads")
        return result


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def same(one, other):
    """Up to the last bit of bfloat16, which batching may change."""
    return one.keys() == other.keys() and all(
        one[name].shape == other[name].shape
        and torch.allclose(one[name].float(), other[name].float(), rtol=0.01, atol=0.001)
        for name in one
    )


def trials(name, signals, seed):
    """One trial for each of these signals."""
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    chance = random.Random(f"{name} {seed}")
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as server:
        folder = Path(temporary).resolve()
        if name.endswith("@bucket"):
            port = server.enter_context(servers.minio_server(folder))
            bench = BucketTrials(name.removesuffix("@bucket"), folder, port)
        else:
            bench = Trials(name, folder)
        for count, number in enumerate(signals):
            launched = bench.scenario.ranks and number == signal.SIGKILL
            target = TARGETS[count % len(TARGETS)] if launched else "process"
            while (result := bench.kill(chance, target, number)) is None:
                pass
            yield result | {"scenario": name, "signal": signal.Signals(number).name}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="+", metavar="SCENARIO=KILLS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--also", nargs="*", default=[], help="signals to send once each")
    options = parser.parse_args()
    for name, _, kills in (entry.partition("=") for entry in options.kills):
        signals = [signal.SIGKILL] * int(kills) + [signal.Signals[one] for one in options.also]
        for result in trials(name, signals, options.seed):
            print(json.dumps(result), flush=True)
