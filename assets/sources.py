"""The files that a pipeline is made from, as observed assets."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import dagster as dg

from tensorkiln.assets.tags import SEEN_TAG
from tensorkiln.core.errors import KilnError, explained_os_errors
from tensorkiln.core.fingerprint import Stamps, digest_json
from tensorkiln.resources import lease


@dataclass(frozen=True)
class Sighting:
    version: str
    files: int
    problem: str | None = None


@dataclass(frozen=True)
class Source:
    key: dg.AssetKey
    description: str
    kinds: set[str]
    stamps: Callable[[], Stamps]
    """File -> its stamp. Sensors call it at every tick, so it reads no file."""
    settings: object = None
    """JSON of the settings that say how it is used. A change to them counts as a change to it."""

    def look(self) -> Sighting:
        try:
            with explained_os_errors():
                stamps = self.stamps()
        except KilnError as error:
            return Sighting(digest_json(str(error)), 0, str(error))
        return Sighting(digest_json([self.settings, stamps]), len(stamps))


def combined_version(sightings: Iterable[Sighting]) -> str:
    return digest_json([sighting.version for sighting in sightings])[:16]


def observed(name: str, sources: Sequence[Source], quiet_seconds: float) -> dg.AssetsDefinition:
    @dg.multi_observable_source_asset(  # type: ignore[untyped-decorator]
        name=f"{name}__sources",
        specs=[
            dg.AssetSpec(one.key, description=one.description, kinds=one.kinds) for one in sources
        ],
        group_name=name,
        can_subset=True,
        required_resource_keys={lease.KEY},
    )
    def observe(context: dg.AssetExecutionContext) -> Iterator[dg.ObserveResult]:
        sightings, tags = [source.look() for source in sources], context.run.tags
        # A copy may have begun between the sensor's look and this run.
        seen = tags.get(SEEN_TAG)
        while seen not in (None, now := combined_version(sightings)):
            context.log.info("The sources are changing. Waiting until they are quiet.")
            time.sleep(quiet_seconds)
            seen, sightings = now, [source.look() for source in sources]
        for source, sighting in zip(sources, sightings, strict=True):
            if source.key in context.selected_asset_keys:
                yield dg.ObserveResult(
                    asset_key=source.key,
                    data_version=dg.DataVersion(sighting.version),
                    metadata=sighting_metadata(sighting),
                )

    return cast("dg.AssetsDefinition", observe)


def sighting_metadata(sighting: Sighting) -> dict[str, str | int]:
    return {"problem": sighting.problem} if sighting.problem else {"files": sighting.files}
