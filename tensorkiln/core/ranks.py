"""This process's place in a torchrun launch, if it is in one."""

import os
import sys
import threading
import time

from tensorkiln.core.fingerprint import digest_json

_POLL_SECONDS = 0.5


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if _launched() else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) if _launched() else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if _launched() else 1


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if _launched() else 1


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def launch_id(work: object) -> str | None:
    """The same for all ranks of one launch that do this work. None outside torchrun."""
    names = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
    return digest_json([work, *map(os.environ.get, names)]) if _launched() else None


def number_across_nodes() -> None:
    """Where each node has a torchrun of its own, number their ranks as those of one launch."""
    if place := os.environ.pop("TENSORKILN_NODE", None):
        node, nodes = map(int, place.split("/"))
        os.environ["RANK"] = str(node * local_world_size() + local_rank())
        os.environ["WORLD_SIZE"] = str(nodes * local_world_size())


def exit_with_launcher() -> None:
    """torchrun cannot stop its ranks when it is killed, so each watches for that itself."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    if _launched():
        threading.Thread(target=watch, daemon=True).start()


def _launched() -> bool:
    # Cluster images often set RANK for every process, with no other rank in sight.
    return "TORCHELASTIC_RUN_ID" in os.environ
