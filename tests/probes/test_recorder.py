"""What the recorder keeps and refuses. The safetensors library reads its files back."""

import gc
import json
import os
import weakref
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from tensorkiln import KilnError, Recorder
from tensorkiln.probes.recorder import recording
from tensorkiln.probes.recorder.options import RecorderOptions
from tensorkiln.probes.recorder.tokens import TokenChoice

FILE = Path("mine/prompt_0000.safetensors")
SAME = nn.Identity()
Pair = namedtuple("Pair", "text image")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def numbered(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def record(*results, prompt=None, **options):
    """The file's tensors, after a module has returned each of these in one step."""
    recorder = Recorder("mine", {"x": SAME}, **options)
    with recorder.prompt(0, "a fox", **prompt or {}):
        for result in results:
            SAME(result)
    return load_file(FILE)


def description():
    with safe_open(FILE, "pt") as file:
        return json.loads(file.metadata()["tensorkiln_snapshot"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_states_are_exact_and_the_model_is_left_as_it_was(dtype):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(5, 1))
    model, inputs = model.to(dtype), torch.randn(2, 3, 1, 7, 3).to(dtype)

    def train(at):
        torch.manual_seed(1)
        model.zero_grad()
        results = []
        for chunk, step in [(1, 2), (0, 0), (0, 1), (1, 0), (0, 2), (1, 1)]:
            at(chunk=chunk, step=step, timestep=900 - 100 * step)
            results.append(model(inputs[chunk, step]))
        torch.stack(results).sum().backward()
        return torch.stack(results), model[0].weight.grad

    recorder = Recorder("mine", {"first/in": model[0], "whole": model})
    with recorder.prompt(0, "a red 狐", seed=7):
        results, gradient = train(recorder.at)
    assert all(map(torch.equal, (results, gradient), train(lambda **_: None)))
    assert not any(module._forward_hooks for module in model.modules())

    saved = load_file(FILE)
    wanted = torch.stack([model[0](one) for one in inputs.flatten(0, 1)]).view(2, 3, 7, 5)
    torch.testing.assert_close(saved["features/first/in"], wanted, rtol=0, atol=0)
    assert not saved["features/first/in"].equal(wanted.relu())  # as a hook that kept no copy
    assert saved["features/whole"][1, 2].equal(results[0, 0])
    assert saved["timesteps"].tolist() == [[900, 800, 700]] * 2
    about = description()
    assert (about["format"], about["prompt"], about["seed"]) == (1, "a red 狐", 7)
    assert about["options"]["layers"] == ["first/in", "whole"]


A, B = numbered(1, 3, 2), -numbered(1, 3, 2)


@pytest.mark.parametrize(
    ("results", "options", "wanted"),
    [
        ([(B, None, [A])], {}, B),
        ([{"cache": object(), "states": B}], {}, B),
        ([(A, B)], {"output": 1}, B),
        ([(A, B)], {"output": {"x": -1}}, B),
        ([Pair(A, B)], {"output": "image"}, B),
        ([{"a": A, "values": B}], {"output": "values"}, B),
        ([B.mT[..., None]], {"output": lambda x: x.flatten(2).mT}, B),
        ([B.transpose(0, 1)], {"output": lambda x: x.transpose(0, 1)}, B),
        ([B[0]], {}, B),
        ([B[0, 0]], {}, B[:, :1]),
        ([torch.cat([A, B])], {"batch_index": 1}, B),
        ([B, A], {"call": 0}, B),
        ([A, B, A], {"call": 1}, B),
        ([A, B], {"call": "each"}, torch.cat([A, B])),
        ([A, B, A], {"call": "each", "steps": [1]}, B),
        ([A, B[:, :1]], {"call": "each", "last_tokens": 1}, torch.cat([A[:, 2:], B[:, :1]])),
        ([A], {"last_tokens": 9}, A),
        ([A], {"max_tokens": 2}, A[:, [0, 2]]),
    ],
)
def test_each_stated_rule(results, options, wanted):
    assert record(*results, **options)["features/x"].equal(wanted[None])


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        ([(A, B)], {}, r"chunk 0, step 0 gave a tuple of tensors \(0: \[1, 3, 2\], 1: .* output="),
        ([None], {}, "gave a NoneType"),
        ([(A, B)], {"output": 2}, "with no 2"),
        ([(A, None)], {"output": 1}, "Choose a tensor"),
        ([A], {"output": 0}, "means nothing"),
        ([torch.cat([A, B])], {}, "a batch of 2.* batch_index="),
        ([A], {"batch_index": 1}, "no row 1"),
        ([A[0]], {"batch_index": 0}, "batch_index needs"),
        ([A[None]], {}, r"not \[batch, tokens, width\]"),
        ([A[:, :0]], {}, r"gave shape \[1, 0, 2\]"),
        ([A.long()], {}, "gave int64 values"),
        ([A.to("meta")], {}, "meta tensor"),
        ([A, A], {}, "layer x, chunk 0, step 0 was called twice.* call=0"),
        ([A], {"call": 1}, "has no call 1"),
        ([], {}, "layer x was never called"),
        ([A], {"steps": [0, 5]}, "step 5 has no record"),
        ([A, A[:, :1]], {"call": "each"}, r"step 1 gave float32 \[1, 2\] after .* last_tokens=1"),
        ([A, A.half()], {"call": "each"}, "gave float16"),
        ([A, numbered(1, 4, 2)], {"call": "each", "max_tokens": 2}, "must agree"),
        ([A], {"grid": (1, 2, 2)}, r"gave 3 tokens, but the grid \(1, 2, 2\) has 4"),
        ([A], {"prompt": {"coords": [[0, 0, 0]]}}, "but coords have 1"),
        ([A], {"prompt": {"coords": A[0]}}, "coords are not integers"),
        ([A], {"prompt": {"coords": [[0] * 3] * 3, "grid": (1, 1, 3)}}, "not both"),
        ([A], {"prompt": {"seed": 0.5}}, "seed is 0.5"),
        ([A], {"grid": (3, 1)}, "frames, height, width"),
        ([A], {"grid": (3, 1, 1), "max_tokens": 2}, "one for each frame"),
        ([A], {"max_tokens": 0}, "1 or more"),
        ([A], {"max_tokens": 1, "last_tokens": 1}, "not both"),
        ([A], {"call": "last"}, "call is 'last'"),
        ([A], {"steps": 4}, "List the steps"),
        ([A], {"output": {"y": 0}}, "output names 'y'"),
    ],
)
def test_what_no_rule_covers_is_refused(results, options, message):
    with pytest.raises(KilnError, match=message):
        record(*results, **options)
    assert not FILE.exists()
    assert not SAME._forward_hooks


def test_misuse_is_explained():
    for layers in ([SAME], {}, {"x": "layers.1"}, {0: SAME}):
        with pytest.raises(KilnError, match="Give"):
            Recorder("mine", layers)
    Path("file").touch()
    with pytest.raises(KilnError, match="is a file"):
        Recorder("file", {"x": SAME})
    recorder = Recorder("mine", {"x": SAME})
    with pytest.raises(KilnError, match="inside `with"):
        recorder.at(step=1)
    with pytest.raises(KilnError, match="id is 'fox'"), recorder.prompt("fox"):
        pass
    with pytest.raises(KilnError, match="already"), recorder.prompt(0), recorder.prompt(1):
        pass


def test_a_prompt_that_fails_leaves_nothing_even_if_the_script_goes_on():
    recorder = Recorder("mine", {"x": SAME})
    with pytest.raises(ZeroDivisionError), recorder.prompt(0):
        SAME(A), 1 / 0
    with pytest.raises(KilnError, match="called twice"), recorder.prompt(1):  # noqa: PT012
        SAME(A)
        with pytest.raises(KilnError):
            SAME(B)
    with recorder.prompt(2):
        SAME(A)
    assert recorder.done() == {2}


def test_pausing_and_choosing_steps():
    recorder = Recorder("mine", {"x": SAME}, steps=[30, 0])
    with recorder.prompt(0):
        for step in (0, 10, 30):
            recorder.at(step=step, timestep=torch.tensor([step, step]))
            SAME(A + step)
            recorder.pause()
            SAME(B)
    assert load_file(FILE)["features/x"][0].equal(torch.cat([A, A + 30]))
    assert (description()["steps"], load_file(FILE)["timesteps"].tolist()) == ([0, 30], [[0, 30]])


@pytest.mark.parametrize("second", [None, torch.tensor([1, 2]), float("nan"), "soon"])
def test_timesteps_are_whole_or_absent(second):
    recorder = Recorder("mine", {"x": SAME})
    with pytest.raises(KilnError, match="timestep"), recorder.prompt(0):  # noqa: PT012
        for step, timestep in enumerate([5, second]):
            recorder.at(step=step, timestep=timestep)
            SAME(A)


def test_a_pipeline_that_counts_its_steps_again_is_refused():
    recorder = Recorder("mine", {"x": SAME})
    with pytest.raises(KilnError, match="ended step 0, but"), recorder.prompt(0):  # noqa: PT012
        for step in (0, 1, 0):
            SAME(A)
            recorder.on_step_end(None, step, 1.0, {})


def test_coords_follow_the_tokens_that_are_kept():
    coords = torch.tensor([[0, 5, 5], [1, 6, 6], [2, 7, 7]])
    saved = record(A, prompt={"coords": coords}, max_tokens=2, grid=(1, 9, 9))
    assert saved["coords"].equal(coords[[0, 2]])


@settings(max_examples=150)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    st.integers(3, 250),
    st.sampled_from(["grid", "limit", "last"]),
)
def test_each_kept_token_is_the_one_that_its_position_and_coords_name(grid, limit, way):
    most, last = (None, limit) if way == "last" else (limit, None)
    options = RecorderOptions({}, None, None, None, most, last, "")
    tokens = TokenChoice(options, None if way == "limit" else grid, None)
    states = torch.cartesian_prod(*map(torch.arange, grid))  # each token holds its own coords
    kept = tokens.take(states)
    assert 0 < len(kept) == len(kept.unique(dim=0)) <= limit
    assert kept.equal(states[tokens.positions(len(states))])
    if way != "grid" or len(states) <= limit:
        assert len(kept) == min(limit, len(states))
    if way != "limit":
        assert kept.tolist() == tokens.coords().tolist()


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_snapshot_is_never_replaced_in_silence(monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    record(A)
    before = FILE.read_bytes()
    FILE.write_bytes(before[:-4])
    record(A)  # the same values mend it
    with pytest.raises(KilnError, match=r"other values, and was kept.* overwrite=True"):
        record(B)
    with pytest.raises(KilnError, match="recorded with call=None, not 0"):
        record(A, call=0)
    with pytest.raises(KilnError, match=r"recorded with layers=\['x'\]"):
        Recorder("mine", {"y": SAME})
    recorder = Recorder("mine", {"x": SAME})
    with pytest.raises(KilnError, match="holds the prompt 'a fox'"), recorder.prompt(0, "an owl"):
        pytest.fail("the model ran")
    assert FILE.read_bytes() == before
    assert record(B, overwrite=True)["features/x"][0].equal(B)
    assert [path for path in Path("mine").rglob("*") if path.is_file()] == [FILE]


def test_nothing_of_a_prompt_is_held_after_it(monkeypatch):
    held, real = [], recording.to_host

    def watched(tensor):
        copy = real(tensor)
        assert copy[0].untyped_storage().nbytes() == 2 * 4 * 4  # the kept tokens alone
        assert not copy[0].requires_grad
        held.append(weakref.ref(copy[0]))
        return copy

    monkeypatch.setattr(recording, "to_host", watched)
    recorder = Recorder("mine", {"x": SAME}, last_tokens=2)
    with recorder.prompt(0):
        SAME(torch.randn(1, 100, 4, requires_grad=True) * 2)
        assert held[0]() is not None
    gc.collect()
    assert held[0]() is None


def test_a_compiled_model():
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU())
    compiled, recorder = torch.compile(model, backend="eager"), Recorder("mine", {"x": model[0]})
    for prompt_id, states in [(1, B), (0, A)]:
        with recorder.prompt(prompt_id):
            result = compiled(states)
        assert result.equal(compiled(states))
    assert load_file(FILE)["features/x"][0].equal(model[0](A))
