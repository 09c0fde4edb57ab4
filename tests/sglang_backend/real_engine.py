"""The real SGLang on a CPU. `make test-sglang` runs this file; pytest alone does not collect it."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tensorkiln import Cache
from tensorkiln.text.sglang import encoder
from tests.platform.processes import started, wait_for
from tests.text.pipelines import encode_prompt, make_pipeline
from tests.tiny import PROMPTS, assert_holds, error, make_model, write_prompts

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON = Path(__file__).parents[2] / ".venv-sglang/bin/python"
FLAGS = ["--backend", "sglang", "--sglang-python", PYTHON, "--device", "cpu"]
EXACT = ["--compute-dtype", "float32", "--store-dtype", "float32"]
LOOPBACK = "0100007F"  # as /proc/net writes 127.0.0.1


@pytest.fixture(autouse=True)
def cpu_engine(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("cpu_kernels")), prepend=":")
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    # The environment is installed uncompiled, and the engine's processes each import all of it.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def llama(tmp_path):
    return make_model(tmp_path / "llama", hidden_size=256, head_dim=64, initializer_range=0.05)


def local_addresses(pids):
    """Of the TCP and UDP sockets that these processes have open."""
    opened = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}").glob("fd/*")):
        with suppress(OSError):
            opened.add(os.readlink(link))
    tables = [path.read_text() for path in Path("/proc/net").glob("[tu][cd]p*")]
    sockets = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {one[1].partition(":")[0] for one in sockets if f"socket:[{one[9]}]" in opened}


@pytest.mark.hub
def test_smollm2_equals_transformers(embed, tmp_path):
    prompts = PROMPTS | {"very-long": "a fox, a hen and an owl, " * 80}
    result = embed(prompts, *FLAGS, *EXACT, "--shard-size", 3, model=SMOL).json
    print(result)
    assert result["encoder"]["backend"] == "sglang"
    assert_holds(Cache(tmp_path / "cache"), SMOL, prompts, limit=1e-4)


def test_qwen_image_needs_no_processor_and_equals_diffusers(embed, tmp_path):
    pipeline = make_pipeline("QwenImagePipeline", folder := tmp_path / "pipeline")
    assert not list(folder.rglob("*processor*"))
    result = embed(PROMPTS, *FLAGS, *EXACT, "--recipe", "qwen-image", model=folder).json
    print(result)
    assert result["encoder"]["backend"] == "sglang"
    cache = Cache(tmp_path / "cache")
    for id, text in PROMPTS.items():
        assert error(cache.get(id), encode_prompt(pipeline, "qwen-image", text)) < 1e-4, id


def test_two_ranks_split_a_model_on_loopback_and_leave_no_process(llama, tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    paths = ["--model", llama, "--prompts", prompts, "--out", tmp_path / "cache"]
    command = ["tensorkiln", "embed", *paths, *FLAGS, *EXACT, "--tp-size", 2, "--json"]
    addresses = set()
    # The engine renames its processes, which would overwrite the family's mark.
    with started(command, tmp_path / "log", SPT_NOENV="1") as family:

        def ended():
            addresses.update(local_addresses(family.members()))
            return family.process.poll() is not None

        wait_for(ended, "the command")
        assert family.process.returncode == 0, family.output
        wait_for(lambda: not family.members(), "the engine to go")
    print(result := json.loads(family.output.splitlines()[-1]))
    assert result["encoder"]["tp_size"] == 2
    assert addresses == {LOOPBACK}
    assert_holds(Cache(tmp_path / "cache"), llama, PROMPTS, limit=1e-4)


def test_rows_lost_to_the_radix_cache_are_an_error(embed, llama, tmp_path, monkeypatch):
    right = encoder.engine_arguments
    wrong = {"disable_radix_cache": False}
    monkeypatch.setattr(encoder, "engine_arguments", lambda *given: right(*given) | wrong)
    outcome = embed(PROMPTS, *FLAGS, model=llama, status=1)
    assert "did not give one row for each token" in outcome.err
    assert not list((tmp_path / "cache").glob("*.safetensors"))
