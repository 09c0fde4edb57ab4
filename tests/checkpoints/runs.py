"""Ways to change a copy of the fixture, and to look at a result."""

import errno
import json
import os
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import LlamaConfig, LlamaForCausalLM

from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.core.files.atomic import remove

FIXTURE = Path(__file__).parents[1] / "fixtures" / "hrm"
LAST = "fsdp2_epoch_10"


def edit_settings(run, arch=None, **top):
    path = run / "all_config.yaml"
    config = yaml.safe_load(path.read_text()) | top
    config["arch"] |= arch or {}
    path.write_text(yaml.safe_dump(config))


def load_with_torch(folder):
    dcp_to_torch_save(folder, folder.parent / "whole.pt")
    return torch.load(folder.parent / "whole.pt", weights_only=True)


def edit_state(run, change):
    """Load the last epoch with torch's own reader, change it, and save it from one rank."""
    state = load_with_torch(run / LAST)
    change(state)
    remove(run / LAST)
    save_alone(state, run / LAST)


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def read_json(path):
    return json.loads(path.read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def same_tensors(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[k], right[k]) for k in left)


def failed(outcome):
    checks = outcome.json["checks"]
    return {check["name"]: check for check in checks if check["blocking"] and not check["passed"]}


def tiny_llama(**changes):
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(**sizes | {"num_hidden_layers": 1, "initializer_range": 0.5} | changes)
    )


def close_folder(monkeypatch, folder):
    """Permissions do not stop root, who may be running the tests."""
    right = os.listdir

    def listdir(path="."):
        if os.path.realpath(path) == os.path.realpath(folder):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return right(path)

    monkeypatch.setattr(os, "listdir", listdir)
