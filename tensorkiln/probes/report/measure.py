"""The report's figures: how large the features are, and how fast they turn."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from tensorkiln.core.files.atomic import replacing
from tensorkiln.core.progress import progress
from tensorkiln.probes.read.dataset import ProbeDataset
from tensorkiln.probes.read.manifest import PLOT, PRIVATE, RECORDS, REPORT_FOLDER, SUMMARY
from tensorkiln.probes.report.plot import MEASURES, plot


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
    summary = groups[list(MEASURES)].mean().assign(prompts=groups["prompt_id"].nunique())
    for name, table in [(RECORDS, records), (SUMMARY, summary.reset_index())]:
        with replacing(folder / name, staging=root / PRIVATE) as temporary:
            table.to_parquet(temporary, index=False)
    with replacing(folder / PLOT, staging=root / PRIVATE) as temporary:
        plot(records).savefig(temporary, format="png")


def measure(features: torch.Tensor) -> dict[str, NDArray[np.float64]]:
    """Means over tokens, each `[chunks, steps]`. A first step or chunk has no cosine: NaN."""
    values = np.empty(features.shape, np.float32)
    torch.from_numpy(values).copy_(features)  # several times faster than numpy's conversion
    norms = np.sqrt(np.vecdot(values, values))

    def cosines(later: Any, earlier: Any) -> Any:
        lengths = np.maximum(norms[later] * norms[earlier], np.finfo(np.float32).tiny)
        return (np.vecdot(values[later], values[earlier]) / lengths).mean(-1)

    result = {name: np.full(features.shape[:2], np.nan) for name in MEASURES}
    result["norm"][:] = norms.mean(-1)
    result["step_cosine"][:, 1:] = cosines(np.s_[:, 1:], np.s_[:, :-1])
    result["chunk_cosine"][1:] = cosines(np.s_[1:], np.s_[:-1])
    return result


def _item_table(item: dict[str, Any]) -> pd.DataFrame:
    rows = []
    for role, features in item["features"].items():
        figures = measure(features)
        # A recorded item says which chunks and steps it has.
        chunks = item.get("chunks", range(features.shape[0]))
        steps = item.get("steps", range(features.shape[1]))
        for row, column in np.ndindex(*features.shape[:2]):
            values = [float(figures[name][row, column]) for name in MEASURES]
            chunk, step = int(chunks[row]), int(steps[column])
            rows.append([item["model_family"], item["prompt_id"], role, chunk, step, *values])
    return pd.DataFrame(rows, columns=["family", "prompt_id", "role", "chunk", "step", *MEASURES])
