"""Pacing a build by posing as a slow rank: nobody builds a unit while the test has its claim."""

from contextlib import ExitStack, contextmanager

from tensorkiln.core.files.locks import opened_lock, try_lock
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.write.plan import pending_units, read_plan, read_receipt
from tests.platform.processes import wait_for


class Claims:
    def __init__(self, cache):
        self.folder = Folder(cache)
        self.plan = read_plan(self.folder)
        self._held = {unit: ExitStack() for unit in pending_units(self.folder, self.plan)}
        for unit, stack in self._held.items():
            assert try_lock(stack.enter_context(opened_lock(self._path(unit))))

    def _path(self, unit):
        return self.folder.root / f".kiln/work/{unit}.claim"

    def release(self, *units):
        for unit in units or list(self._held):
            self._held.pop(unit).close()

    def is_claimed(self, unit):
        with opened_lock(self._path(unit)) as lock:
            return not try_lock(lock)

    def let_build(self, unit, family):
        self.release(unit)
        while_alive(family, lambda: read_receipt(self.folder, self.plan, unit))


@contextmanager
def claimed(cache):
    claims = Claims(cache)
    try:
        yield claims
    finally:
        claims.release()


def while_alive(family, condition):
    """Wait for the condition, and fail at once if the command ends first."""
    wait_for(lambda: condition() or family.process.poll() is not None, "the command")
    result = condition()
    assert result, family.output
    return result


def shard_stamps(cache):
    """A shard that is built again has the same name, but is another file."""
    return {(path.name, path.stat().st_mtime_ns) for path in cache.glob("*.safetensors")}
