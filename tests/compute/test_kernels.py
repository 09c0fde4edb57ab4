"""In new processes, since transformers binds kernels once, when it imports a modeling file."""

import os
import subprocess
import sys

import pytest
import torch.distributed.checkpoint as dcp
import transformers

from tests.tiny import PROMPTS, write_prompts

KERNEL = "def {}(*arguments, **options):\n    raise RuntimeError('a GPU kernel was called')\n"
STAND_INS = {
    "fla/__init__.py": "",
    "fla/ops/__init__.py": "",
    "fla/ops/gated_delta_rule.py": KERNEL.format("chunk_gated_delta_rule"),
    "causal_conv1d.py": KERNEL.format("causal_conv1d_fn"),
}
MODELING = "transformers.models.qwen3_5.modeling_qwen3_5"
# Newer releases bind the kernels but call them only on a GPU, so it is the import that counts.
BOUND = "print(sorted({'fla.ops.gated_delta_rule', 'causal_conv1d'} & set(sys.modules)))"
COMMAND = f"""
from tensorkiln.cli.main import main
assert main(sys.argv[1:]) == 0 and {MODELING!r} in sys.modules
{BOUND}
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
"""


@pytest.fixture
def python(tmp_path):
    """Runs code with the stand-ins installed, and gives what it printed last."""
    for name, source in STAND_INS.items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])

    def run(code, *arguments):
        answer = subprocess.run(
            [sys.executable, "-c", f"import sys\n{code}", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
        assert answer.returncode == 0, answer.stderr
        assert "falling back" not in answer.stderr
        return answer.stdout.splitlines()[-1]

    return run


def test_transformers_alone_binds_the_stand_ins(python):
    assert python(f"import {MODELING}\n{BOUND}") == "['causal_conv1d', 'fla.ops.gated_delta_rule']"


def test_embed_binds_no_kernel(python, tiny_model, tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    paths = ["--model", tiny_model("qwen3_5"), "--prompts", prompts, "--out", "cache"]
    assert python(COMMAND, "embed", *paths, "--device", "cpu", "--compute-dtype", "float32") == "[]"


def test_parity_binds_no_kernel(python, tiny_model):
    assert python(COMMAND, "parity", tiny_model("qwen3_5")) == "[]"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_checkpoint_gate_binds_no_kernel(python, tiny_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder := tiny_model("qwen3_5"))
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "run/step-1", no_dist=True)
    paths = ["--ckpt-path", "run", "--hf-config", folder, "--out", "release"]
    assert python(COMMAND, "convert", *paths) == "[]"


def test_a_package_that_was_imported_first_is_hidden_and_then_put_back(python):
    code = f"""
import fla
from tensorkiln.compute.kernels import hide_kernels_from_transformers
hide_kernels_from_transformers()
import {MODELING}
assert sys.modules["fla"] is fla
{BOUND}
"""
    assert python(code) == "[]"
