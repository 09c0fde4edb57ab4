"""The files that a pipeline is made from, as observed assets."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import dagster as dg

from tensorkiln.assets.reporting import Metadata
from tensorkiln.core.errors import InputError, KilnError, explained_os_errors
from tensorkiln.core.fingerprint import Stamps, changed_at, digest_json
from tensorkiln.resources import lease

_MAX_WAITS = 3


class Observation(NamedTuple):
    version: str
    quiet_version: str | None
    """Of the quiet files alone. None where they are of no use without the others."""
    metadata: Metadata


@dataclass(frozen=True)
class Source:
    key: dg.AssetKey
    description: str
    kind: str
    stamps: Callable[[], Stamps]
    """File -> its stamp. Sensors call it at every tick."""
    settings: object = None
    """JSON of the settings that say how it is used. A change to them counts as a change to it."""
    deps: Sequence[dg.AssetKey] = ()
    metadata: Metadata = field(default_factory=dict)
    divisible: bool = True
    """Whether some of its files can be used while others are being written."""

    def observe(self, quiet_seconds: float = 0) -> Observation:
        cutoff = time.time() - quiet_seconds
        try:
            with explained_os_errors():
                stamps = self.stamps()
        except KilnError as error:
            version = digest_json(str(error))
            return Observation(version, version, self.metadata | {"problem": str(error)})
        version, metadata = digest_json([self.settings, stamps]), {"files": len(stamps)}
        quiet = {file: stamp for file, stamp in stamps.items() if changed_at(stamp) <= cutoff}
        part = digest_json([self.settings, quiet]) if quiet and self.divisible else None
        whole = len(quiet) == len(stamps)
        return Observation(version, version if whole else part, self.metadata | metadata)


def observed(name: str, sources: Sequence[Source]) -> dg.AssetsDefinition:
    @dg.multi_observable_source_asset(  # type: ignore[untyped-decorator]
        name=f"{name}__sources",
        specs=[
            dg.AssetSpec(
                one.key,
                deps=one.deps,
                description=one.description,
                metadata=one.metadata,
                kinds={one.kind},
            )
            for one in sources
        ],
        group_name=name,
        can_subset=True,
        required_resource_keys={lease.KEY},
    )
    def observe(context: dg.AssetExecutionContext) -> Iterator[dg.ObserveResult]:
        for source in (one for one in sources if one.key in context.selected_asset_keys):
            version, _, metadata = source.observe()
            yield dg.ObserveResult(source.key, metadata, data_version=dg.DataVersion(version))

    return cast("dg.AssetsDefinition", observe)


def await_quiet(sources: Sequence[Source], seconds: float) -> float | None:
    """Give busy files that long to finish. If some go on changing, the cutoff for the others."""
    found = [source.observe(seconds) for source in sources]
    if all(one.version == one.quiet_version for one in found):
        return None
    for _ in range(_MAX_WAITS):  # no longer, since the step may hold the GPUs' pool
        before, cutoff = found, time.time()
        time.sleep(seconds)
        found = [source.observe(seconds) for source in sources]
        if [one.version for one in found] == [one.version for one in before]:
            return None  # whatever the file server's clock says
        if all(one.quiet_version for one in found):
            return cutoff
    raise InputError("The sources are still being written. The sensor goes on once they are quiet.")
