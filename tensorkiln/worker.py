"""One rank of a build that Dagster launched: `python -m tensorkiln.worker FOLDER`.

The folder holds the order, and a note from each rank on how it ended: torchrun itself reports
only an exit status. With `--wait MODULE`, it imports that, and then reads the folder from stdin.
"""

import fcntl
import importlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import InputError, KilnError, explained_os_errors
from tensorkiln.core.progress import forwarding_log, log
from tensorkiln.core.quiet import quieten_libraries
from tensorkiln.core.ranks import exit_with_launcher, number_across_nodes, rank, world_size
from tensorkiln.core.wording import counted

OUTPUT = "output"
_OUTPUT_TAIL_CHARACTERS = 3000


@dataclass(frozen=True)
class WorkOrder:
    pipeline: str
    settings: dict[str, Any]
    units: list[int]
    lease: str
    """A file that the run keeps locked while it lives."""


def write_order(folder: Path, order: WorkOrder) -> None:
    (folder / "order.json").write_text(json.dumps(asdict(order)))


def read_notes(folder: Path, state: str) -> list[dict[str, Any]]:
    notes = (json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json")))
    return [note for note in notes if note["state"] == state]


def remove_notes(folder: Path) -> None:
    for path in folder.glob("rank-*.json"):
        path.unlink()


def failure_of(folder: Path, ending: str, output: str) -> KilnError:
    """The error of the rank that failed by itself. torchrun stopped the others."""
    for note in read_notes(folder, "failed"):
        headline = f"Rank {note['rank']}: {note['message']}"
        if note["checks"]:
            return CheckError(headline.splitlines()[0], [Check(**one) for one in note["checks"]])
        return InputError(headline) if note["bad_input"] else KilnError(headline)
    headline = ending
    if killed := [str(note["rank"]) for note in read_notes(folder, "running")]:
        headline = f"Rank {', '.join(killed)} was killed, most often for lack of memory. {ending}"
    tail = output[-_OUTPUT_TAIL_CHARACTERS:].strip()
    return KilnError(f"{headline} Finished shards are kept: run again to build the rest.\n{tail}")


def main(folder: Path) -> int:
    def note(state: str, **facts: object) -> None:
        temporary = folder / f"note-{rank()}-{state}"
        temporary.write_text(json.dumps({"rank": rank(), "state": state, **facts}))
        temporary.replace(folder / f"rank-{rank()}.json")

    exit_with_launcher()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quieten_libraries()
    order = WorkOrder(**json.loads((folder / "order.json").read_text()))
    number_across_nodes()
    try:
        note("running")
        threading.Thread(target=_exit_with_run, args=[order.lease, note], daemon=True).start()
        with _logging_to_run(), explained_os_errors():
            _build(order)
    except KeyboardInterrupt:
        note("stopped")
    except KilnError as error:
        checks = [asdict(one) for one in error.checks] if isinstance(error, CheckError) else []
        note("failed", message=str(error), checks=checks, bad_input=isinstance(error, InputError))
    except Exception:
        note("failed", message=traceback.format_exc(), checks=[], bad_input=False)
    else:
        note("done")
        return 0
    return 1


def _wait_for_order(module: str) -> Path:
    quieten_libraries()
    with suppress(Exception):  # the build meets the same error, and reports it
        importlib.import_module(module)
    if not (given := sys.stdin.read()):  # the backfill was killed
        sys.exit()
    folder, variables = json.loads(given)
    os.environ.update(variables)
    os.chdir(folder)
    with open(OUTPUT, "wb") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    return Path(folder)


def _build(order: WorkOrder) -> None:
    from tensorkiln.pipelines import pipeline_named
    from tensorkiln.store.format.folder import Folder
    from tensorkiln.store.write.claims import build_units
    from tensorkiln.store.write.plan import required_plan

    pipeline = pipeline_named(order.pipeline)
    settings = pipeline.settings.model_validate(order.settings)
    shards, ranks = counted(len(order.units), "shards"), counted(world_size(), "ranks")
    log.info("Building %s on %s for %s", shards, ranks, settings.out.name)
    build_units(pipeline, settings, required_plan(Folder(settings.out)), order.units)


def _exit_with_run(lease: str, note: Callable[..., None]) -> None:
    """The lock comes free only when the run's process is gone. Status 0 asks for no restart."""
    with suppress(OSError), open(lease, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    # Only a run that lives reads this, and then its lock has not reached this node.
    message = (
        f"{socket.gethostname()} does not see the run's lock on {lease}. Mount the file system "
        "with flock across nodes: NFS without nolock or local_lock, Lustre with flock."
    )
    with suppress(OSError):
        note("failed", message=message, checks=[], bad_input=True)
    os._exit(0)


@contextmanager
def _logging_to_run() -> Iterator[None]:
    """Pipes takes one writer. Rank 0's progress counts the other ranks' units too."""
    if rank():
        yield
        return
    from dagster_pipes import open_dagster_pipes

    pipes = open_dagster_pipes()
    try:
        with forwarding_log(pipes.log.log):
            yield
    finally:
        pipes.close()


if __name__ == "__main__":
    sys.exit(main(_wait_for_order(sys.argv[2]) if sys.argv[1] == "--wait" else Path(sys.argv[1])))
