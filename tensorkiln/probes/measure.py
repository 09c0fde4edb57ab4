"""The report's figures: how large the features are, and how fast they turn."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from tensorkiln.core.atomic import replacing
from tensorkiln.core.progress import progress
from tensorkiln.probes.dataset import ProbeDataset
from tensorkiln.probes.manifest import PRIVATE, REPORT_FOLDER
from tensorkiln.probes.report import PLOT, RECORDS, SUMMARY

# Each measure's title, and the axis along which it is plotted.
_MEASURES = {
    "norm": ("feature norm", "step"),
    "step_cosine": ("cosine with the step before", "step"),
    "chunk_cosine": ("cosine with the chunk before", "chunk"),
}


def write_report(root: Path, *, reuse: bool) -> None:
    """With `reuse`, items that the last report measured are not read again."""
    folder = root / REPORT_FOLDER
    folder.mkdir(exist_ok=True)
    known = dict(list(pd.read_parquet(folder / RECORDS).groupby("checksum"))) if reuse else {}
    dataset = ProbeDataset(root)

    def table_of(index: int, checksum: str) -> pd.DataFrame:
        if checksum in known:
            return known[checksum]
        return _item_table(dataset[index]).assign(checksum=checksum)

    tables = []
    with ThreadPoolExecutor(2) as pool, progress("Measuring", len(dataset), "items") as advance:
        for table in pool.map(table_of, range(len(dataset)), dataset.inventory["checksum"]):
            tables.append(table)
            advance(1)
    records = pd.concat(tables, ignore_index=True)
    groups = records.groupby(["family", "role"], sort=False)
    summary = groups[list(_MEASURES)].mean().assign(prompts=groups["prompt_id"].nunique())
    for name, table in [(RECORDS, records), (SUMMARY, summary.reset_index())]:
        with replacing(folder / name, staging=root / PRIVATE) as temporary:
            table.to_parquet(temporary, index=False)
    with replacing(folder / PLOT, staging=root / PRIVATE) as temporary:
        _plot(records).savefig(temporary, format="png")


def measure(features: torch.Tensor) -> dict[str, NDArray[np.float64]]:
    """Means over tokens, each `[chunks, steps]`. A first step or chunk has no cosine: NaN."""
    values = np.empty(features.shape, np.float32)
    torch.from_numpy(values).copy_(features)  # several times faster than numpy's conversion
    norms = np.sqrt(np.vecdot(values, values))

    def cosines(later: Any, earlier: Any) -> Any:
        lengths = np.maximum(norms[later] * norms[earlier], np.finfo(np.float32).tiny)
        return (np.vecdot(values[later], values[earlier]) / lengths).mean(-1)

    result = {name: np.full(features.shape[:2], np.nan) for name in _MEASURES}
    result["norm"][:] = norms.mean(-1)
    result["step_cosine"][:, 1:] = cosines(np.s_[:, 1:], np.s_[:, :-1])
    result["chunk_cosine"][1:] = cosines(np.s_[1:], np.s_[:-1])
    return result


def _item_table(item: dict[str, Any]) -> pd.DataFrame:
    rows = []
    for role, features in item["features"].items():
        figures = measure(features)
        for chunk, step in np.ndindex(*features.shape[:2]):
            values = [float(figures[name][chunk, step]) for name in _MEASURES]
            rows.append([item["model_family"], item["prompt_id"], role, chunk, step, *values])
    return pd.DataFrame(rows, columns=["family", "prompt_id", "role", "chunk", "step", *_MEASURES])


def _plot(records: pd.DataFrame) -> Figure:
    families = list(records.groupby("family", sort=False))
    figure = Figure(figsize=(1.2 + 3 * len(families), 7.5))
    spacing = {"left": 0.9 / figure.get_figwidth(), "right": 0.97, "top": 0.95, "bottom": 0.07}
    grid = figure.subplots(
        3, len(families), squeeze=False, gridspec_kw=spacing | {"hspace": 0.35, "wspace": 0.3}
    )
    for column, (family, table) in zip(grid.T, families, strict=True):
        column[0].set_title(str(family))
        for axes, (name, (_, along)) in zip(column, _MEASURES.items(), strict=True):
            for role, rows in table.groupby("role", sort=False):
                axes.plot(rows.groupby(along)[name].mean(), marker="o", label=role)
            axes.set_xlabel(along)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for axes, (title, _) in zip(grid[:, 0], _MEASURES.values(), strict=True):
        axes.set_ylabel(title)
    grid[0, 0].legend(fontsize="small")
    return figure
