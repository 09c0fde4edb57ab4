"""An entry of the project file as an asset group: what all of its assets share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import dagster as dg

from tensorkiln.assets.reporting import Events, check_results
from tensorkiln.core.checks import CheckError
from tensorkiln.core.errors import InputError, KilnError, explained_os_errors
from tensorkiln.core.locks import known_as
from tensorkiln.core.progress import forwarding_log
from tensorkiln.core.settings import Settings, with_key_hint
from tensorkiln.resources import lease

Entry = TypeVar("Entry", bound=Settings)
Body = Callable[[dg.AssetExecutionContext], Events]


@dataclass(frozen=True)
class Group(Generic[Entry]):
    name: str
    settings: Entry

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, asset])

    def asset(
        self,
        key: dg.AssetKey,
        description: str,
        *,
        checks: Mapping[str, str] | None = None,
        resources: Iterable[str] = (),
        **options: Any,
    ) -> Callable[[Body], dg.AssetsDefinition]:
        """`dagster.asset`, for a body that runs under a lease and reports our errors."""
        define = dg.asset(
            key=key,
            description=description,
            group_name=self.name,
            check_specs=[
                dg.AssetCheckSpec(name, asset=key, description=meaning)
                for name, meaning in (checks or {}).items()
            ],
            required_resource_keys={lease.KEY, *resources},
            **options,
        )
        return lambda body: cast("dg.AssetsDefinition", define(self._reported(body)))

    def _reported(self, body: Body) -> Body:
        """Our log goes to the run, and our errors fail it by their text."""

        @wraps(body)
        def run(context: dg.AssetExecutionContext) -> Events:
            try:
                holder = f"Dagster's run {context.run.run_id[:8]} of {self.name}"
                with forwarding_log(context.log.log), explained_os_errors(), known_as(holder):
                    yield from body(context)
            except KilnError as error:
                if isinstance(error, CheckError):
                    yield from check_results(context, error.checks)
                if isinstance(error, CheckError | InputError):
                    folder = Path(getattr(context.resources, lease.KEY).folder)
                    lease.mark_needs_mending(folder, self.name, context.run.run_id)
                raise dg.Failure(
                    with_key_hint(str(error), self.settings), allow_retries=False
                ) from None

        return run
