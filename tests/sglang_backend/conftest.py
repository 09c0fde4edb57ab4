import gc
import json
from contextlib import suppress
from pathlib import Path

import pytest


def alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


class StandIn:
    """Makes `import sglang` in a child process give the stand-in engine."""

    flags = ("--backend", "sglang", "--device", "cpu")

    def __init__(self, records, monkeypatch):
        self._records, self._monkeypatch = records, monkeypatch
        records.mkdir()
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_in")), prepend=":")
        monkeypatch.setenv("STAND_IN_RECORDS", str(records))

    def fail(self, fault, after=0):
        self._monkeypatch.setenv("STAND_IN_FAULT", fault)
        self._monkeypatch.setenv("STAND_IN_AFTER", str(after))

    @property
    def starts(self):
        return [json.loads(path.read_text()) for path in self._records.glob("*.json")]

    @property
    def running(self):
        return [pid for start in self.starts for pid in start["processes"] if alive(pid)]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    yield StandIn(tmp_path / "engines", monkeypatch)
    gc.collect()  # an engine lives as long as its encoder
