import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from os import environ, kill
from pathlib import Path
from signal import SIGKILL

PATIENCE_SECONDS = 400


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        spent = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A costly question, asked without a pause, takes a core from the work that it waits for.
        time.sleep(min(max(0.05, 20 * (time.thread_time() - spent)), 1))


class Family:
    """A command and all its descendants, known by a mark in their environment."""

    def __init__(self, arguments, log, python=sys.executable, **variables):
        self._mark, self._log = uuid.uuid4().hex, log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [python, "-m", *map(str, arguments)],
                env=environ | variables | {"TEST_FAMILY": self._mark},
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._log.read_text()

    def members(self, *variables):
        wanted = {one.encode() for one in (f"TEST_FAMILY={self._mark}", *variables)}
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if wanted <= set(path.read_bytes().split(b"\0")):
                    found.append(int(path.parent.name))
        return found


@contextmanager
def started(arguments, log, python=sys.executable, **variables):
    family = Family(arguments, log, python, **variables)
    try:
        yield family
    finally:
        for pid in family.members():
            with suppress(ProcessLookupError):
                kill(pid, SIGKILL)
        family.process.wait()


def listening(pids):
    """The local addresses of these processes' listening TCP sockets, as /proc writes them."""
    sockets = set()
    for descriptor in (one for pid in pids for one in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    tables = Path("/proc/net").glob("tcp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
