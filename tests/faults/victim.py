"""The real command line, which signals itself at a chosen moment. torchrun runs this as its script.

Moments are counted in changes to the output, so that they fall where the command works
however busy the machine is. A delay after the change reaches the moments in between.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch

from tensorkiln.cli import main

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.chmod"}
_REQUESTS = ("b'PUT /", "b'DELETE /")


def run(aim):
    # After a fork torch makes its pool again on first use, and two threads at once break that.
    torch.set_num_threads(1)
    notes = Path(aim["notes"])
    (notes / f"{os.getpid()}.pid").touch()
    while len(list(notes.glob("*.pid"))) < int(os.environ.get("WORLD_SIZE", 1)):
        time.sleep(0.005)  # so that "all ranks" can find them all
    launcher = os.getppid()
    changes = os.open(notes / "changes", os.O_WRONLY | os.O_CREAT | os.O_APPEND)  # of all ranks

    def fire():
        (notes / "fired").write_text(str(time.time()))
        ranks = [int(path.stem) for path in notes.glob("*.pid") if int(path.stem) != os.getpid()]
        targets = {"launcher": [launcher], "all ranks": [launcher, *ranks, os.getpid()]}
        for process in targets.get(aim["target"], [os.getpid()]):
            try:
                os.kill(process, aim["signal"])
            except ProcessLookupError:
                continue

    timer = threading.Timer(aim.get("delay", 0), fire)

    def count(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        sends = event == "http.client.send" and repr(arguments[1]).startswith(_REQUESTS)
        if sends or ((writes or event in _CHANGES) and str(arguments[0]).startswith(aim["folder"])):
            os.write(changes, b".")
            if os.lseek(changes, 0, os.SEEK_CUR) == aim["change"]:
                timer.start() if aim["delay"] else fire()

    sys.addaudithook(count)
    try:
        main.run()
    except SystemExit as end:
        if end.code:  # torchrun waits for its script to return
            raise
    # A forked rank next waits on an event of torchrun's, which hangs if a waiter is killed.
    if timer.is_alive():
        timer.join()


if __name__ == "__main__":
    run(json.loads(os.environ["FAULT_AIM"]))
