"""Starting, asking and stopping the process that holds the engine."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError, KilnError

_HOST = Path(__file__).with_name("host.py")
_OUTPUT_TAIL_LINES = 15
# The engine has a process group of its own, and must not join that of the launch.
_TORCHRUN_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_"),
)


class EngineProcess:
    """Ends with `stop`, with the last reference to it, or with this process however it dies."""

    def __init__(self, python: Path | None) -> None:
        self.python = os.path.abspath(python) if python else sys.executable
        if not shutil.which(self.python):
            raise InputError(f"--sglang-python: {self.python} is not a program. Check the path.")
        self._folder = Path(tempfile.mkdtemp(prefix="kiln-"))
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs, (self._folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [self.python, "-P", _HOST, str(theirs.fileno()), self._folder],
                env=_environment(self._folder),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _stop, process, self._folder)

    def ask(self, doing: str, method: str, **arguments: object) -> tuple[dict[str, Any], bytes]:
        """Call a method of `Host`. `doing` ends the sentence "SGLang failed while"."""
        try:
            self._connection.send_bytes(json.dumps([method, arguments]).encode())
            answer = json.loads(self._connection.recv_bytes())
            states = self._connection.recv_bytes()
        except (EOFError, OSError):
            answer, states = {"error": f"its process ({self.python}) ended"}, b""
        if "error" in answer:
            output = (self._folder / "output").read_text(errors="replace").strip().splitlines()
            tail = "".join(f"\n  {line}" for line in output[-_OUTPUT_TAIL_LINES:])
            self.stop()
            raise KilnError(
                f"SGLang failed while {doing}: {answer['error']}\nFinished shards are kept, and "
                "--backend transformers can build the rest."
                + (f" The engine's last lines:{tail}" if tail else "")
            )
        return answer, states


def _environment(folder: Path) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_TORCHRUN_VARIABLES)
    }
    return inherited | {
        # Without these, the engine finds its address by connecting to a public one.
        **dict.fromkeys(["SGLANG_HOST_IP", "HOST_IP", "MASTER_ADDR"], "127.0.0.1"),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        # torch's TCP store listens on every interface, whatever host it is given.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder / 'rendezvous'}",
        "HF_HUB_OFFLINE": "1",
    }


def _stop(process: subprocess.Popen[bytes], folder: Path) -> None:
    with suppress(ProcessLookupError), process:
        os.killpg(process.pid, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
