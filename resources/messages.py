"""Reading Pipes messages from a file whose writer may be on another node, and may start again."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_pipes import PipesDefaultMessageWriter, PipesParams

from tensorkiln.core.background import in_thread
from tensorkiln.core.progress import log

_POLL_SECONDS = 0.5


class MessageFile(dg.PipesMessageReader):
    """Dagster's own file reader stops at half a line, and takes the first `closed` for the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_read = 0

    @contextmanager
    def read_messages(self, handler: dg.PipesMessageHandler) -> Iterator[PipesParams]:
        def follow(ended: threading.Event) -> None:
            closing, last = None, False
            while not last:
                last = ended.wait(_POLL_SECONDS)
                for message in self._new_messages():
                    if message["method"] == "closed":
                        closing = message
                    elif message["method"] == "log":  # our log reaches the run, and a terminal
                        line = message["params"]
                        log.log(logging.getLevelNamesMapping()[line["level"]], line["message"])
                    else:
                        handler.handle_message(message)
            if closing:
                handler.handle_message(closing)

        self._path.touch()
        with in_thread(follow):
            yield {PipesDefaultMessageWriter.FILE_PATH_KEY: str(self._path)}

    def no_messages_debug_text(self) -> str:
        return f"Nothing was written to {self._path}."

    def _new_messages(self) -> Iterator[Any]:
        # NFS promises another node's writes only to a file that is opened afresh.
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self._bytes_read += len(line)
            with suppress(ValueError):  # its writer was killed in the middle of it
                yield json.loads(line)
