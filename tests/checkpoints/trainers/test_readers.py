"""What the real trainers wrote gives the logits that their live models gave."""

import argparse
import os
import shutil
import zipfile
from itertools import cycle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from tensorkiln import KilnError
from tensorkiln.checkpoints.readers import deepspeed, verl
from tensorkiln.checkpoints.readers.archive import read_archives
from tensorkiln.checkpoints.readers.tensors import read_tensor
from tensorkiln.checkpoints.readers.unsharded import read_file
from tensorkiln.checkpoints.series import source_files
from tensorkiln.checkpoints.settings import SeriesSettings
from tensorkiln.checkpoints.sources import SourceFiles
from tests.checkpoints.runs import flip_bit
from tests.checkpoints.test_dcp import Trap
from tests.checkpoints.trainers.helpers import FIXTURES, error_of_release

ZERO = "run/global_step{}/zero_pp_rank_1_mp_rank_00_{}_states.pt"
VERL = "run/global_step_{}/actor/model_world_size_{}_rank_{}.pt"


@pytest.fixture
def alter(monkeypatch):
    """Changes what a reader finds in each file, since the trainer is not here to write it."""

    def install(reader, change):
        def read(*given):
            for state in (states := read_archives(*given)):
                change(state)
            return states

        monkeypatch.setattr(reader, "read_archives", read)

    return install


@pytest.mark.parametrize("name", sorted(os.listdir(FIXTURES)))
def test_the_release_is_the_live_model(saved_by, release, name):
    saved_by(name)
    assert release("--verify=load").json["epoch"] == 2
    assert error_of_release() < 1e-5
    assert not release("--verify=load").json["converted"]


@pytest.mark.parametrize("name", ["deepspeed-2", "deepspeed-3", "verl"])
def test_the_step_before_is_not(saved_by, release, name):
    saved_by(name)
    release("--verify=load", "--ckpt-epoch=1")
    assert error_of_release() > 0.01


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("deepspeed-2", ZERO.format(2, "optim")),
        ("deepspeed-2", "run/global_step2/mp_rank_00_model_states.pt"),
        ("deepspeed-3", ZERO.format(2, "model")),
        ("verl", VERL.format(2, 3, 1)),
    ],
)
def test_a_cut_or_missing_file_is_named(saved_by, release, name, file):
    saved_by(name)
    os.truncate(file, 3000)
    assert f"{Path(file).name} is cut short" in release(status=2).err
    os.unlink(file)
    assert f"{Path(file).name} is missing" in release(status=2).err


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("deepspeed-2", ZERO.format(1, "optim"), ZERO.format(2, "optim")),
        ("deepspeed-3", ZERO.format(1, "model"), ZERO.format(2, "model")),
        ("deepspeed-3", ZERO.format(1, "optim"), ZERO.format(2, "optim").replace("k_1", "k_3")),
        ("verl-hybrid", VERL.format(1, 4, 1), VERL.format(2, 4, 1)),
        ("verl", VERL.format(1, 3, 1), VERL.format(2, 2, 1)),
        ("verl", VERL.format(2, 3, 0), VERL.format(2, 3, 1)),
    ],
)
def test_a_mixture_of_two_saves_is_refused(saved_by, release, name, source, target):
    saved_by(name)
    shutil.copy(source, target)
    assert "is a mixture of two saves" in release(status=2).err
    assert not Path("out").exists()


def test_verls_ranks_must_be_at_one_step(saved_by, release):
    saved_by("verl")
    for rank, step in enumerate([2, 1, 2]):
        extra = VERL.format(2, 3, rank).replace("model_", "extra_state_")
        torch.save({"lr_scheduler": {"last_epoch": step}}, extra)
    assert "rank_1.pt is of step 1" in release(status=2).err


def test_deepspeeds_optimizers_must_be_at_one_step(saved_by, release, alter):
    def add_step(state):
        inner = {"state": {0: {"step": next(counts)}}}
        state.get("optimizer_state_dict", {})["optimizer_state_dict"] = inner

    saved_by("deepspeed-3")
    torch.save([torch.tensor(step) for step in (2.0, 2.0, 1.0)], "steps.pt")
    [[two, two_again, one]] = read_archives(Path(), ["steps.pt"], SourceFiles())
    alter(deepspeed, add_step)
    counts = cycle([two, two_again, one])
    assert "the optimizer's step differs" in release(status=2).err
    counts = cycle([two, two_again])
    release("--verify=load")


@pytest.mark.parametrize("name", ["deepspeed-2", "deepspeed-3"])
def test_master_weights_of_a_larger_model_are_refused(saved_by, release, alter, name):
    saved_by(name)
    alter(deepspeed, lambda state: "module" in state and state["param_shapes"][-1].popitem())
    assert "values too many" in release(status=2).err


def test_a_tensor_that_verl_split_twice_is_refused(saved_by, release, alter):
    def split_twice(state):
        spec = state["model.norm.weight"].spec.state
        spec["placements"] = spec["placements"][-1:] * 2

    saved_by("verl-hybrid")
    alter(verl, split_twice)
    assert "only FSDP's own sharding is read" in release(status=2).err


def test_a_save_that_verl_has_not_finished_is_passed_over(saved_by, release):
    saved_by("verl")
    Path("run/global_step_2/actor/fsdp_config.json").unlink()
    shutil.rmtree("run/global_step_2/actor/huggingface")
    outcome = release("--verify=load")
    assert outcome.json["epoch"] == 1
    assert "actor: it has no fsdp_config.json" in outcome.err


def test_a_second_model_is_named_and_can_be_asked_for(saved_by, release, cli):
    saved_by("verl")
    shutil.copytree("run/global_step_2/actor", "run/global_step_2/critic")
    assert "Passing over run/global_step_2/critic, another model" in release("--verify=load").err
    asked = cli("convert", "--verify=load", "--ckpt-path=run/global_step_2/critic", "--out=critic")
    assert "Passing over" not in asked.err


@pytest.mark.parametrize("tag", [b"global_step1", b"\xef\xbb\xbfglobal_step1\r\n"])
def test_a_save_in_progress_is_passed_over(saved_by, release, tag):
    saved_by("deepspeed-2")
    Path("run/latest").write_bytes(tag)
    outcome = release("--verify=load")
    assert outcome.json["epoch"] == 1
    assert "Passing over run/global_step2: run/latest names global_step1" in outcome.err


def test_a_flipped_bit_is_noticed(saved_by, release):
    saved_by("deepspeed-3")
    index = deepspeed.read_index(Path("run/global_step2"), SourceFiles())
    chunk = index["model.norm.weight"].chunks[1]
    flip_bit(chunk.file, chunk.offset)
    assert f"{chunk.file} is damaged" in release(status=2).err


def test_the_config_is_asked_for_only_where_the_run_has_none(saved_by, release):
    saved_by("accelerate")
    shutil.move("config", "elsewhere")
    Path("run/config.json").write_text('{"learning_rate": 0.2}')
    assert "Add --hf-config" in release(status=2).err
    shutil.copy("elsewhere/config.json", "run/checkpoint-2")
    release("--verify=load")
    assert error_of_release() < 1e-5


def test_deepspeed_under_the_trainer(saved_by, release):
    saved_by("deepspeed-3")
    for step in (1, 2):
        os.renames(f"run/global_step{step}", f"run/checkpoint-{step}/global_step{step}")
    Path("run/checkpoint-3").mkdir()
    assert "Passing over run/checkpoint-3" in release("--verify=load").err
    assert error_of_release() < 1e-5


def test_zero_1_lists_no_frozen_parameters_and_may_record_no_stage(saved_by, release, alter):
    def as_stage_1(state):
        state.update(frozen_param_fragments=None, frozen_param_shapes=None)
        state.get("optimizer_state_dict", {}).pop("zero_stage", None)

    saved_by("deepspeed-2-lora")
    alter(deepspeed, as_stage_1)
    release("--verify=load")
    assert error_of_release() < 1e-5


def test_weights_offloaded_to_nvme_are_refused(saved_by, release):
    saved_by("deepspeed-3")
    Path("run/global_step2/offloaded_tensors").mkdir()
    assert "offloaded to NVMe" in release(status=2).err


@pytest.mark.parametrize(
    "name",
    [
        "actor/huggingface/generation_config.json",
        "actor/huggingface/tokenizer.json",
        "tokenizer.json",
    ],
)
def test_a_file_that_the_run_gains_makes_the_release_stale(saved_by, release, name):
    saved_by("verl")
    release("--verify=load")
    text = Tokenizer(models.WordLevel({"a": 0}, "a")).to_str() if "tokenizer" in name else "{}"
    (file := Path("run/global_step_2", name)).write_text(text)
    assert release("--verify=load", "--dry-run").json["state"] == "stale"
    watched = source_files(SeriesSettings(ckpt_path="run", out_dir="releases"))
    assert any(map(file.samefile, watched))


def test_weights_in_a_list_are_named_as_unused(saved_by, release):
    saved_by("accelerate-full")
    state = torch.load(file := Path("run/checkpoint-2/pytorch_model_fsdp.bin"))
    torch.save({"model": state, "ema": {"shadow_params": [*state.values()]}}, file)
    assert "under 'ema' are not used" in release("--verify=load").err


def test_a_model_split_by_tensor_parallelism_is_refused(saved_by, release):
    saved_by("deepspeed-2")
    Path("run/global_step2/mp_rank_01_model_states.pt").touch()
    assert "mp_rank_01_model_states.pt', so the model is split" in release(status=2).err


def test_a_pickle_runs_no_code(tmp_path):
    others = {"trap": Trap(tmp_path / "sprung"), "arguments": argparse.Namespace(seed=1)}
    torch.save({"model": {"a.weight": torch.ones(2)}} | others, tmp_path / "checkpoint.pt")
    assert list(read_file(tmp_path / "checkpoint.pt", SourceFiles())) == ["model.a.weight"]
    assert not (tmp_path / "sprung").exists()


def test_a_tensor_may_not_reach_past_its_values(tmp_path):
    torch.save({"a.weight": torch.ones(4)}, tmp_path / "whole.pt")
    with (
        zipfile.ZipFile(tmp_path / "whole.pt") as whole,
        zipfile.ZipFile(tmp_path / "short.pt", "w") as short,
    ):
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 12 if name.endswith("data/0") else None])
    with pytest.raises(KilnError, match="a tensor lies outside"):
        read_file(tmp_path / "short.pt", SourceFiles())


@given(
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e5m2]),
    st.data(),
)
def test_any_view_is_read_as_torch_saved_it(tmp_path_factory, shape, dtype, data):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(9).to(dtype)
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    steps = st.tuples(st.integers(0, 2), st.none(), st.integers(1, 2))
    tensor = tensor[tuple(slice(*data.draw(steps)) for _ in shape)]
    path = tmp_path_factory.getbasetemp() / "view.pt"
    torch.save({"first": torch.ones(3), "view": tensor}, path)
    read = read_tensor(read_file(path, SourceFiles())["view"])
    assert read.dtype == dtype
    assert torch.equal(read.float(), tensor.float())
