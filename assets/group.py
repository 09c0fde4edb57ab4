"""An entry of the project file as an asset group, and what every kind of entry has to say.

A run's partitions are fixed at its launch. So `NAME_plan` runs first, and its table lists the runs
that are left `to_do`. The sensor and `backfill` both read that list. Every step plans for itself
too, which costs little, so no run rests on a plan that is out of date.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, wraps
from typing import Any, ClassVar, Generic, cast

import dagster as dg

from tensorkiln.assets.instance import last_run_failed, observed_versions, shown
from tensorkiln.assets.reporting import Events, Metadata, check_fields
from tensorkiln.assets.runs import SENSOR_TAG, Run
from tensorkiln.assets.sources import Source, await_quiet
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import InputError, KilnError, explained_os_errors
from tensorkiln.core.files.locks import known_as
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import forwarding_log
from tensorkiln.core.settings import with_key_hint
from tensorkiln.core.status import Status
from tensorkiln.project.file import Project
from tensorkiln.project.lineage import Entry
from tensorkiln.resources import lease

Body = Callable[[dg.AssetExecutionContext], Events]
"""Beside Dagster's events it yields `Check`s, of its own asset or of one of its `deps`."""

INPUTS_CHECK = {"inputs_usable": "The sources and settings can be read. If not, this says where."}
_RETRIES = 2


class Group(ABC, Generic[Entry]):
    verb: ClassVar[str]
    """What it does to a unit of work: the key of their count."""
    units: ClassVar[str]
    """What its dynamic partitions are called."""
    table: str
    """The asset that plans."""
    jobs: Mapping[str, tuple[list[str], str]]
    """The assets and the description of each job but `NAME_plan`."""
    pool: str | None = None
    """The concurrency pool of the runs after planning."""

    def __init__(self, name: str, settings: Entry, project: Project) -> None:
        self.name, self.settings, self.project = name, settings, project
        self.partitions_name = f"{name}_{self.units}"
        self.partitions = dg.DynamicPartitionsDefinition(name=self.partitions_name)
        self.resources: dict[str, Any] = {}
        self._checks: dict[str, list[dg.AssetCheckKey]] = {}

    @cached_property
    @abstractmethod
    def sources(self) -> list[Source]: ...

    @abstractmethod
    def assets(self) -> list[dg.AssetsDefinition]: ...

    @abstractmethod
    def likely_keys(self) -> Sequence[str]:
        """The partitions, as far as they are known without a plan."""

    @abstractmethod
    def runs_between(self, instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        """After planning: the runs for `--partitions FIRST...LAST`."""

    @abstractmethod
    def status(self, *, rehearsed: bool) -> Status:
        """A dry run is `rehearsed`: it can afford to know more."""

    @abstractmethod
    def warnings(self) -> list[str]:
        """What holds for the result, built now or not. It raises if there is none."""

    def exists(self) -> bool:
        """Whether any version is published. Asked only of a group that can wait for another."""
        return False

    def needs_decision(self) -> bool:
        """Whether it would refuse the next output of a group that it waits for."""
        return False

    def conditions(self) -> object:
        """JSON of the settings that decide whether a run succeeds, and not what it makes."""
        return None

    def starting_early(self, *, rebuild: bool) -> AbstractContextManager[None]:
        """Around a backfill: starts what its later runs are sure to need."""
        return nullcontext()

    def counting(self) -> Callable[[], dict[str, Any]]:
        """Called before a backfill. What it returns gives more counts afterwards."""
        return dict

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, asset])

    def cutoff(self, context: dg.AssetExecutionContext) -> float | None:
        """A sensor's run leaves out the files that have changed since, and so are being written."""
        seconds = self.project.settings.sensors.quiet_seconds
        return await_quiet(self.sources, seconds) if SENSOR_TAG in context.run.tags else None

    def sources_seen(self, instance: dg.DagsterInstance) -> str:
        return digest_json(observed_versions(instance, [one.key for one in self.sources]))[:16]

    def shows(self, instance: dg.DagsterInstance, asset: str, version: str | None) -> bool:
        """Whether Dagster has this version as healthy and synced, which even a touch undoes."""
        found = [shown(instance, self.key(asset), name) for name in ("version", "sources_seen")]
        current = found == [version, self.sources_seen(instance)]
        return current and not last_run_failed(instance, self.key(asset))

    def published(
        self, context: dg.AssetExecutionContext, version: str, metadata: Metadata
    ) -> dg.MaterializeResult[Any]:
        metadata |= {"version": version, "sources_seen": self.sources_seen(context.instance)}
        return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(version))

    def planned(self, recipe: object, metadata: Metadata, runs: Iterable[Run]) -> Events:
        """The version is of the recipe alone: a new input must not make the others look stale."""
        to_do = {"to_do": dg.MetadataValue.json(list(map(str, runs)))}
        version = dg.DataVersion(digest_json(recipe))
        yield dg.MaterializeResult(metadata=metadata | to_do, data_version=version)

    def to_do(self, instance: dg.DagsterInstance, before: float | None = None) -> list[Run] | None:
        """By the latest plan. None where there is none, or only one of version 0.1.0."""
        runs = shown(instance, self.key(self.table), "to_do", before=before)
        return runs and [Run(*run.split(" ")) for run in runs]

    def asset(
        self,
        name: str,
        description: str,
        *,
        deps: Sequence[str | dg.AssetKey],
        checks: Mapping[str, str] | None = None,
        partition_label: str | None = None,
        reads_all: bool = True,
        **options: Any,
    ) -> Callable[[Body], dg.AssetsDefinition]:
        """`dagster.asset`, for a body that runs under a lease. Define them from upstream down.

        The body also reports the checks of those `deps` that are given by name. Unless it
        `reads_all` of the inputs, it can find them unusable, but never usable.
        """
        specs = [
            dg.AssetCheckSpec(check, asset=self.key(name), description=meaning)
            for check, meaning in (checks or {}).items()
        ]
        self._checks[name] = [spec.key for spec in specs]
        named = [one for one in (*deps, name) if isinstance(one, str)]
        known = [key for one in named for key in self._checks.get(one, ())]
        define = dg.asset(
            key=self.key(name),
            description=description,
            deps=[self.key(one) if isinstance(one, str) else one for one in deps],
            group_name=self.name,
            check_specs=specs,
            required_resource_keys={lease.KEY, *options.pop("resources", ())},
            **options,
        )

        def decorate(body: Body) -> dg.AssetsDefinition:
            @wraps(body)
            def step(context: dg.AssetExecutionContext) -> Events:
                about = {partition_label: context.partition_key} if partition_label else {}
                yield from self._step(context, body, known, about, reads_all=reads_all)

            return cast("dg.AssetsDefinition", define(step))

        return decorate

    def _step(
        self,
        context: dg.AssetExecutionContext,
        body: Body,
        known: list[dg.AssetCheckKey],
        about: Metadata,
        *,
        reads_all: bool,
    ) -> Events:
        """Our log goes to the run, our checks to their assets, and an error fails it in words."""
        checks, failure = [Check("inputs_usable", True)] if reads_all else [], None
        try:
            with (
                forwarding_log(context.log.log),
                explained_os_errors(),
                known_as(f"Dagster's run {context.run.run_id[:8]} of {self.name}"),
            ):
                for event in body(context):
                    if isinstance(event, Check):
                        checks.append(event)
                    else:
                        yield event
        except KilnError as error:
            failure = with_key_hint(str(error), self.settings)
            if isinstance(error, CheckError):
                checks += error.checks
            elif isinstance(error, InputError):
                checks.append(Check("inputs_usable", False, failure))
            elif SENSOR_TAG in context.run.tags and context.retry_number < _RETRIES:
                wait = self.project.settings.sensors.quiet_seconds  # as for a dead rank
                raise dg.RetryRequested(_RETRIES, wait) from error
        by_name = {check.name: check for check in checks}
        for key in (key for key in known if key.name in by_name):
            fields = check_fields(by_name[key.name], about)
            if key in context.selected_asset_check_keys:
                yield dg.AssetCheckResult(asset_key=key.asset_key, **fields)
            elif key.asset_key != context.asset_key:
                yield dg.AssetCheckEvaluation(key.asset_key, **fields)
        if failure:
            raise dg.Failure(failure, allow_retries=False)
