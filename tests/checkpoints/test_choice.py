"""The newest checkpoint is the one with the highest step, and where that is unclear we ask."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.checkpoints.runs.choice import unrecognised
from tensorkiln.checkpoints.runs.listing import Checkpoint, list_checkpoints, newest
from tensorkiln.checkpoints.runs.names import progress_of
from tensorkiln.checkpoints.series import plan_series
from tensorkiln.checkpoints.settings import ConvertSettings, SeriesSettings
from tensorkiln.core.errors import InputError
from tests.checkpoints.runs import LAST, close_folder, same_tensors, weights

OUT = Path("out")


def newest_of(names):
    return newest([Checkpoint(Path("/run", name)) for name in names]).folder.name


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("step=100-loss=2.91", "step=200-loss=1.45"),
        ("epoch_0_step_900", "epoch_1_step_100"),
        ("epoch=1-step=900-val_loss=0.99", "epoch=1-step=1000-val_loss=0.10"),
        ("checkpoint-900", "checkpoint-1000"),
        ("checkpoint-500-0.93", "checkpoint-600-0.91"),
        ("step-900", "step-1k"),
        ("step-100b", "step-200"),
        ("iter_0000900", "iter_0001000"),
        ("900steps", "1000steps"),
        ("step-100_seed9", "step-200_seed1"),
        ("step-100-20260102-235959", "step-200-20260103-010101"),
        ("2026-01-02_23-59-59", "2026-01-03_01-01-01"),
        ("ep0-ba900-rank7", "ep1-ba1000-rank0"),
        ("qwen2.5-7b-900", "qwen2.5-7b-1000"),
        ("best", "step-100"),
        ("epoch_1_900", "epoch_2_500"),
        ("epoch_1_5000", "epoch_1_9000"),
        ("checkpoint-900-of-5000", "checkpoint-1000-of-5000"),
        ("ckpt_1_9000", "ckpt_1_10000"),
        ("model-v9", "model-v10"),
    ],
)
def test_the_later_name_wins(older, newer):
    assert newest_of([older, newer]) == newest_of([newer, older]) == newer


@pytest.mark.parametrize(
    "names",
    [
        ("step-100", "final"),
        ("step-100", "epoch-3"),
        ("step-100", "step-100-ema"),
        ("sft-step-900", "dpo-step-100"),
        ("step-900-20260101", "step-100-20260102"),
        ("loss=2.91", "loss=1.45"),
        ("step_900_stage1", "step_100_stage2"),
        ("step-900-sft", "step-100-dpo"),
        ("sft-v2", "dpo-v1"),
        ("model-v2", "final"),
    ],
)
def test_an_unclear_order_is_asked_about(names):
    with pytest.raises(InputError, match="Give --ckpt-path just one") as refusal:
        newest_of(names)
    assert all(repr(name) in str(refusal.value) for name in names)


@given(
    st.sampled_from(["step={}-loss={:.2f}", "acc{1:.3f}_step{0:07d}", "llama3-8b_iter_{}_{:.1f}"]),
    st.dictionaries(st.integers(0, 10**7), st.floats(0, 99), min_size=1, max_size=6),
)
def test_no_score_changes_the_order(pattern, scores):
    names = {step: pattern.format(step, score) for step, score in scores.items()}
    assert newest_of(names.values()) == names[max(names)]
    assert [progress_of(name).number for name in names.values()] == list(names)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-900-of-5000", 900),
        ("checkpoint_900_gpu8", 900),
        ("checkpoint-900_1767225600", 900),
        ("epoch_1_5000", 5000),
        ("epoch_2_ckpt_1000", 1000),
    ],
)
def test_the_step_among_other_numbers(name, step):
    checkpoint = Checkpoint(Path("/run", name))
    assert checkpoint.number == step
    assert checkpoint.answers_to(step)
    assert not checkpoint.answers_to(step + 1)


def test_a_checkpoint_of_another_form_is_named_unless_it_is_older(tmp_path):
    for folder in ("step-100", "step-50/model", "final/model", "checkpoint-500/fsdp_0", "logs"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / ("a.log" if folder == "logs" else ".metadata")).touch()
    settings = ConvertSettings(ckpt_path=tmp_path, out_dir=OUT, hf_config=tmp_path / "logs")
    first, second = unrecognised(settings, list_checkpoints(settings))
    assert f"{tmp_path}/checkpoint-500/fsdp_0" in first
    assert f"{tmp_path}/final/model" in second


def test_a_run_that_is_gone_is_named_beside_its_releases(tmp_path):
    shutil.copytree(next(Path(__file__).parent.rglob("conversion.json")).parent, tmp_path / "out/a")
    settings = SeriesSettings(ckpt_path=tmp_path / "runn", out_dir=tmp_path / "out", hf_config=OUT)
    assert f"{tmp_path}/runn is not there" in plan_series(settings, dry_run=True).unused[0]


@given(st.text("0123456789.,-_=ekstpoch", max_size=30))
def test_no_name_is_before_itself(name):
    assert not progress_of(name).is_before(progress_of(name))


def test_the_newest_is_converted_and_an_older_one_can_be_asked_for(save, convert_llama):
    old, new = save("run/step=100-loss=2.91"), save("run/step=200-loss=1.45")
    assert convert_llama().json["epoch"] == 200
    assert same_tensors(weights(OUT), new)
    assert "from 100, 200" in convert_llama("--ckpt-epoch", 91, status=2).err
    convert_llama("--ckpt-epoch", 100)
    assert same_tensors(weights(OUT), old)


@pytest.mark.parametrize("name", ["model-v3", "step-3k"])
def test_the_number_that_ends_a_name_still_selects_it(save, convert_llama, name):
    save("run/step-5000"), save(f"run/{name}")
    assert convert_llama("--ckpt-epoch", 3).json["source"]["checkpoint"] == name


def test_a_trainers_folder_is_found_and_its_step_recorded(save, convert_llama):
    for step in (90, 500):
        state = save(f"run/checkpoint-{step}/pytorch_model_fsdp_0")
        save(f"run/checkpoint-{step}/optimizer_0")
    save("run/checkpoint-600/pytorch_model_fsdp_0")
    Path("run/checkpoint-600/pytorch_model_fsdp_0/.metadata").unlink()
    assert "Passing over run/checkpoint-600" in convert_llama().err
    for path in ("run", "run/checkpoint-500", "run/checkpoint-500/pytorch_model_fsdp_0"):
        assert convert_llama(path=path).json["epoch"] == 500
    assert same_tensors(weights(OUT), state)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["global_step_5/actor/model_world_size_2_rank_0.pt"], "actor: it has no fsdp_config"),
        (["global_step5/mp_rank_00_model_states.pt"], "optim_states.pt files"),
        (["checkpoint-5/adapter_model.safetensors"], "is cut short"),
        (["checkpoint-5/model.safetensors", "checkpoint-5/config.json"], "needs no conversion"),
        (["checkpoint-5/optimizer.pt", "checkpoint-5/mine.pt"], "mine.pt is not"),
        (["train.log"], "If the run has not saved yet"),
    ],
)
def test_what_a_run_holds_instead_is_named(convert_llama, files, said):
    for name in files:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).touch()
    assert said in convert_llama(status=2).err


def test_a_later_step_in_another_format_is_named(save, convert_llama):
    save("run/step-1")
    tiny = Path("run/step-2/mine.safetensors")
    tiny.parent.mkdir()
    tiny.touch()
    assert "Passing over run/step-2: it is no checkpoint of a known" in convert_llama().err


def test_a_link_stands_for_its_target(save, convert_llama):
    save("run/step-1")
    state = save("elsewhere/step-7")
    Path("run/latest").symlink_to("../elsewhere/step-7")
    Path("run/best").symlink_to("step-0")  # pruned
    for path in ("run", "run/latest"):
        assert convert_llama(path=path).json["epoch"] == 7
    assert same_tensors(weights(OUT), state)
    shutil.rmtree("elsewhere")
    assert "run/latest is a link to ../elsewhere/step-7" in convert_llama(status=2).err


def test_a_folder_that_an_hrm_run_does_not_count_is_named(convert, run):
    (run / "latest").symlink_to(LAST)
    shutil.copytree(run / LAST, run / "final")
    assert "Passing over 'final' in" in convert("--dry-run").err


@pytest.mark.parametrize("closed", ["run", "run/step-2"])
def test_a_closed_folder_is_not_an_empty_one(save, convert_llama, monkeypatch, closed):
    save("run/step-1"), save("run/step-2")
    close_folder(monkeypatch, closed)
    assert f"{closed}: Permission denied" in convert_llama(status=1).err
