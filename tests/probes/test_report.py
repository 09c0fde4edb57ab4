import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tensorkiln.probes import demo
from tensorkiln.probes.report import measure
from tests.probes.conftest import OUT, arguments, expected, files, set_a_value

REPORT = OUT / "report"


def plain_figures(features):
    values = features.double().numpy()
    norms = np.linalg.norm(values, axis=-1)
    unit = values / norms[..., None]
    steps, chunks = unit[:, 1:] * unit[:, :-1], unit[1:] * unit[:-1]
    return [norms.mean(), steps.sum(-1).mean(), chunks.sum(-1).mean()]


def test_the_report_equals_a_plain_computation_and_is_kept_up_to_date(cli, snapshots, monkeypatch):
    cli(*arguments())
    summary = pd.read_parquet(REPORT / "summary.parquet")
    assert len(summary) == 12
    for row in summary.itertuples():
        items = [expected(f"{row.family}/prompt_000{prompt}") for prompt in (0, 1)]
        wanted = np.mean([plain_figures(item["features"][row.role]) for item in items], axis=0)
        assert [row.norm, row.step_cosine, row.chunk_cosine] == pytest.approx(wanted, abs=1e-5)
    assert Image.open(REPORT / "features.png").width > 900

    before = files()
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'pandas', 'matplotlib']))"
        "\nfrom tensorkiln.cli.main import run; run()"
    )
    subprocess.run([sys.executable, "-c", code, *arguments()], check=True)
    assert files() == before

    measured, real = [], measure.measure
    monkeypatch.setattr(measure, "measure", lambda tensor: measured.append(1) or real(tensor))
    set_a_value(5000)
    cli(*arguments())
    assert len(measured) == 4  # the roles of one item
    changed = pd.read_parquet(REPORT / "summary.parquet")
    moved = changed[changed["norm"] != summary["norm"]]
    assert moved[["family", "role"]].to_numpy().tolist() == [["causal_forcing", "middle"]]

    (REPORT / "records.parquet").write_text("damaged")
    cli(*arguments())
    assert len(pd.read_parquet(REPORT / "records.parquet")) == 6 * 4 * 2 * 4
    pd.testing.assert_frame_equal(pd.read_parquet(REPORT / "summary.parquet"), changed)


def test_steps_and_chunks_are_told_apart_and_extreme_tokens_stay_finite():
    features = torch.full((2, 3, 2, 4), 60000, dtype=torch.float16)
    features[1] *= -1
    features[:, :, 1] = 0
    figures = measure.measure(features)
    assert figures["norm"] == pytest.approx(60000)
    assert figures["step_cosine"][:, 1:].flatten().tolist() == pytest.approx([0.5] * 4)
    assert figures["chunk_cosine"][1].tolist() == pytest.approx([-0.5] * 3)


def test_the_demo_is_labelled_and_one_chunk_has_no_chunk_cosine(cli, snapshots):
    roots = demo.write_demo_snapshots(Path("demo"), prompts=1)
    outcome = cli(*arguments(**roots, chunks=1, max_prompts="all"))
    assert (outcome.err, outcome.out.split("\n")[0]) == (
        "",
        "out: 3 items (3 built, 0 reused, 0 removed).",
    )
    assert all("synthetic" in (root / "SYNTHETIC.txt").read_text() for root in roots.values())
    summary = pd.read_parquet(REPORT / "summary.parquet")
    assert summary["chunk_cosine"].isna().all()
    assert summary["step_cosine"].between(0.5, 1).all()
