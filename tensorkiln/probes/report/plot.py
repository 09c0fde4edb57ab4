"""The report's picture: a column for each family, and a line for each of its roles."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tensorkiln.probes.snapshots.grid import spread

MEASURES = {
    "norm": ("feature norm", "step"),
    "step_cosine": ("cosine with the step before", "step"),
    "chunk_cosine": ("cosine with the chunk before", "chunk"),
}
"""Each measure's title, and the axis along which it is plotted."""
_LEGEND_ROWS = 4
_LONGEST_IN_TWO_COLUMNS = 12


def plot(records: pd.DataFrame) -> Figure:
    families = list(records.groupby("family", sort=False))
    figure = Figure(figsize=(1.2 + 3 * len(families), 8))
    spacing = {"left": 0.9 / figure.get_figwidth(), "right": 0.97, "top": 0.86, "bottom": 0.07}
    grid = figure.subplots(
        3, len(families), squeeze=False, gridspec_kw=spacing | {"hspace": 0.35, "wspace": 0.3}
    )
    for column, (family, table) in zip(grid.T, families, strict=True):
        roles = list(table.groupby("role", sort=False))
        colours = colormaps["viridis"](np.linspace(0, 0.9, len(roles)))
        for axes, (name, (_, along)) in zip(column, MEASURES.items(), strict=True):
            for (_, rows), colour in zip(roles, colours, strict=True):
                axes.plot(rows.groupby(along)[name].mean(), marker="o", color=colour)
            if table[name].isna().all():
                axes.text(0.5, 0.5, f"only one {along}", ha="center", transform=axes.transAxes)
                axes.set_yticks([])
            axes.set_xlabel(along)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _add_legend(column[0], str(family), [str(role) for role, _ in roles])
    for axes, (title, _) in zip(grid[:, 0], MEASURES.values(), strict=True):
        axes.set_ylabel(title)
    return figure


def _add_legend(axes: Any, family: str, roles: list[str]) -> None:
    """Of many roles it names a few: the colours of the others lie between theirs."""
    columns = 2 if max(map(len, roles)) <= _LONGEST_IN_TWO_COLUMNS else 1
    shown = spread(columns * _LEGEND_ROWS, len(roles)).astype(int)
    axes.legend(
        [axes.lines[index] for index in shown],
        [roles[index].replace("$", r"\$") for index in shown],  # or it is read as mathematics
        title=family,
        title_fontsize="large",
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=columns,
        fontsize="small",
        frameon=False,
    )
