"""An entry of the project file as an asset group: what all of its assets share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import dagster as dg

from tensorkiln.assets.reporting import Events, reported
from tensorkiln.resources import lease

Body = Callable[[dg.AssetExecutionContext], Events]


@dataclass(frozen=True)
class Group:
    name: str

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
        return lambda body: cast("dg.AssetsDefinition", define(reported(body)))
