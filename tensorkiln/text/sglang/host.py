"""The engine's own process: `python -P host.py DESCRIPTOR FOLDER`.

SGLang kills the process that started it when its scheduler fails, and pins its own torch. So this
file runs alone, perhaps in another interpreter, and imports nothing of tensorkiln.

A request is the JSON `[method, arguments]`. The answer is a JSON object, then a buffer.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from array import array
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any


class Host:
    def __init__(self) -> None:
        self.states = array("f")
        self._engine: Any = None

    def look(self, for_gpus: bool) -> dict[str, Any]:
        if find_spec("sglang") is None:
            return {"installed": False}
        if not for_gpus:
            return {"installed": True, "gpus": 0}
        import torch

        return {"installed": True, "gpus": torch.cuda.device_count()}

    def start(self, arguments: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
        os.environ.update(environment)
        import sglang

        self._engine = sglang.Engine(**arguments)
        about = {"sglang": sglang.__version__, "torch": version("torch")}
        if arguments["device"] == "cuda":
            import torch

            about["device"] = torch.cuda.get_device_name(arguments["base_gpu_id"])
        return about

    def encode(self, sequences: list[list[int]]) -> dict[str, Any]:
        """How many rows came back for each sequence. Their values are left in `states`."""
        results = self._engine.generate(
            input_ids=sequences,
            # With no new token there are no hidden states either.
            sampling_params={"max_new_tokens": 1, "temperature": 0},
            return_hidden_states=True,
        )
        counts = []
        for result in results:
            rows = (result["meta_info"].get("hidden_states") or [[]])[0]
            counts.append(len(rows))
            for row in rows:
                self.states.fromlist(row)
        return {"rows": counts}


def _end_with_parent(folder: str) -> None:
    """The parent writes nothing to stdin, so the read returns only when it is gone."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: int, folder: str) -> None:
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    os.set_inheritable(descriptor, False)
    tempfile.tempdir = folder  # the engine never deletes its sockets
    connection, host = Connection(descriptor), Host()
    try:
        while True:
            method, arguments = json.loads(connection.recv_bytes())
            try:
                answer = getattr(host, method)(**arguments)
            except Exception as error:
                traceback.print_exc()
                answer = {"error": f"{type(error).__name__}: {error}"}
            connection.send_bytes(json.dumps(answer).encode())
            connection.send_bytes(host.states.tobytes())
            del host.states[:]
    except (EOFError, ConnectionError):
        _end_with_parent(folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
