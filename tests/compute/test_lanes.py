import threading
import time
from contextlib import closing

import pytest
import torch

from tensorkiln.compute.lanes import in_lanes, stop_if_abandoned

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def four_threads(set_threads):
    set_threads(4)


@pytest.mark.parametrize(("items", "threads_each"), [(8, 1), (2, 2), (1, 4)])
def test_lanes_run_at_once_and_share_the_threads(items, threads_each):
    together = threading.Barrier(min(items, 4), timeout=30)

    def work(item):
        together.wait()
        return item, torch.get_num_threads()

    assert list(in_lanes(work, range(items), CPU)) == [(n, threads_each) for n in range(items)]
    assert torch.get_num_threads() == 4


def test_leaving_early_stops_work_in_flight():
    started, finished = [], []

    def work(item):
        started.append(item)
        for _ in range(3000 if item else 0):
            stop_if_abandoned()
            time.sleep(0.01)
        finished.append(item)

    with closing(in_lanes(work, range(100), CPU)) as results:
        next(results)
    assert finished == [0]
    assert len(started) < 100


def test_an_error_in_a_lane_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(in_lanes(lambda item: 1 / item, [2, 1, 0, 3], CPU))
    assert torch.get_num_threads() == 4
