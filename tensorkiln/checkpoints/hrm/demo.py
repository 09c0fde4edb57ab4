"""A tiny HRM-Text run, trained on the spot to reverse four digits."""

import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from torch.distributed.checkpoint.state_dict_saver import save
from torch.nn.functional import cross_entropy

from tensorkiln.checkpoints.hrm.adapter import BUFFER, parameter_shapes
from tensorkiln.checkpoints.hrm.reference import forward
from tensorkiln.checkpoints.hrm.settings import CONFIG, METADATA, read_run_settings
from tensorkiln.checkpoints.sources import SourceFiles

_SPECIAL = ["<pad>", "<question>", "</question>", "</answer>", "<direct>"]
_BOQ, _EOQ, _EOA, _DIRECT = 1, 2, 3, 4
_PREFIX_TOKENS = 7
_STEPS_PER_EPOCH, _BATCH, _EMA = 50, 16, 0.9


def describe_run(folder: Path, vocab_size: int = 16, **arch: int) -> None:
    """Write a run's settings and tokenizer. `arch` replaces the tiny sizes."""
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    vocabulary = {token: number for number, token in enumerate([*_SPECIAL, *"0123456789"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))

    tiny = {"hidden_size": 32, "num_heads": 2, "n_layers": 2, "H_cycles": 1, "L_cycles": 2}
    name = "baselines.hrm_nocarry_bp_warmup@HierarchicalReasoningModel"
    config = {
        "arch": {"name": name, "half_layers": True, "init_type": "lecun_normal", **tiny, **arch},
        "ema": _EMA,
        "fwd_bwd_dtype": "bfloat16",
    }
    tokenizer_info = {
        "tokenizer_path": "tokenizer",
        "boq": _SPECIAL[_BOQ],
        "eoq": _SPECIAL[_EOQ],
        "eoa": _SPECIAL[_EOA],
        "condition_mapping": {"direct": _SPECIAL[_DIRECT]},
    }
    metadata = {"vocab_size": vocab_size, "max_seq_len": 32, "tokenizer_info": tokenizer_info}
    (folder / CONFIG).write_text(yaml.safe_dump(config))
    (folder / METADATA).write_text(yaml.safe_dump(metadata))


def make_run(folder: Path, epochs: int = 2) -> None:
    """Train for a second or so an epoch, and save each one as the real trainer does."""
    describe_run(folder)
    run = read_run_settings(folder, SourceFiles())
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        for name, shape in parameter_shapes(run).items()
    }
    trained = {name: weight.requires_grad_() for name, weight in weights.items() if name != BUFFER}
    averages = {name: weight.detach().clone() for name, weight in trained.items()}
    optimizer = torch.optim.Adam(trained.values(), lr=0.005)

    for epoch in range(1, epochs + 1):
        for _ in range(_STEPS_PER_EPOCH):
            ids = _examples(generator)
            logits = forward(run, weights.__getitem__, ids[:, :-1], [_PREFIX_TOKENS] * _BATCH)
            answers = logits[:, _PREFIX_TOKENS - 1 :].flatten(0, 1)
            optimizer.zero_grad()
            cross_entropy(answers, ids[:, _PREFIX_TOKENS:].flatten()).backward()
            optimizer.step()
            for name, weight in trained.items():
                averages[name].lerp_(weight.detach(), 1 - _EMA)
        state = {
            name: optimizer.state[weight] | {"param_ema": averages[name]}
            for name, weight in trained.items()
        }
        save_alone({"model": weights, "optim": {"state": state}}, folder / f"fsdp2_epoch_{epoch}")


def save_alone(state: dict[str, Any], folder: Path) -> None:
    """Save a DCP checkpoint from this one process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is", UserWarning)
        save(state, checkpoint_id=folder, no_dist=True)


def _examples(generator: torch.Generator) -> Tensor:
    digits = len(_SPECIAL) + torch.randint(10, (_BATCH, 4), generator=generator)
    opening, middle, end = (
        torch.tensor(ids).expand(_BATCH, -1) for ids in ([_BOQ, _DIRECT], [_EOQ], [_EOA])
    )
    return torch.cat([opening, digits, middle, digits.flip(1), end], dim=1)
