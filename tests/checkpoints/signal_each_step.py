"""Replace epoch 2 by epoch 10, and signal the command at one step after another.

After each signal the folder must be one of the two releases, byte for byte, and the next run must
finish the job. Prints [signal, exit code, epoch left published] for each trial.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

from tensorkiln.checkpoints import build, convert, release
from tensorkiln.checkpoints.gate import checks as gate
from tensorkiln.cli import main

STEPS = [
    (build, "read_tensor"),
    (gate, "load"),
    (release, "_exchange"),
    (release, "remove"),
    (convert, "remember"),
]


def victim(arguments, module, name, number):
    torch.set_num_threads(1)  # makes the pool again, before several threads would
    original = getattr(module, name)

    def signalled(*given):
        setattr(module, name, original)
        os.kill(os.getpid(), number)
        return original(*given)

    setattr(module, name, signalled)
    sys.argv[1:] = arguments
    main.run()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


if __name__ == "__main__":
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    out, arguments = Path(sys.argv[1]), sys.argv[2:]
    releases = {}
    for epoch in (10, 2):
        assert main.main([*arguments, f"--ckpt_epoch={epoch}"]) == 0
        releases[epoch] = contents(out)
    old = shutil.copytree(out, out.with_name("old"))

    for number in (signal.SIGKILL, signal.SIGTERM):
        for module, name in STEPS:
            shutil.rmtree(out)
            shutil.copytree(old, out)
            sys.stdout.flush()
            process = multiprocessing.get_context("fork").Process(
                target=victim, args=(arguments, module, name, number)
            )
            process.start()
            process.join()
            [epoch] = [epoch for epoch, files in releases.items() if files == contents(out)]
            print(json.dumps([number, process.exitcode, epoch]))
            assert main.main(arguments) == 0
            assert contents(out) == releases[10]
            assert not list(release.work_folder(out).glob(".*"))
