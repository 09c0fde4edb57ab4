"""The adapter from an HRM-Text run to transformers' `hrm_text`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from tensorkiln.checkpoints.export import Export, by_plain_name, json_file
from tensorkiln.checkpoints.hrm.settings import CONFIG, RunSettings, read_run_settings
from tensorkiln.checkpoints.hrm.tokenizer import export_tokenizer
from tensorkiln.checkpoints.readers.stored import Shape, StoredTensor
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import Dtype
from tensorkiln.core.wording import listing, some

if TYPE_CHECKING:
    from torch import Tensor

BUFFER = "model.zL_init"
_RENAMES = {
    "embed_tokens.embedding_weight": "model.embed_tokens.weight",
    BUFFER: "model.z_L_init",
    "model.H_level.core.": "model.H_module.",
    "model.L_level.core.": "model.L_module.",
}
_NO_PLACE = "not in hrm_text"
# The first rule that matches an unused key explains it.
_DROP_RULES = {
    "EMA weights, not used": re.compile(r"optim\.state\..*\.param_ema"),
    "optimizer state": re.compile(r"optim\..*"),
    _NO_PLACE: re.compile(r"model\.model\.(zH_init|[HL]_level\.core\.rotary_emb\..*)"),
}


def parameter_shapes(run: RunSettings) -> dict[str, Shape]:
    """The trainer's state dict."""
    width, inner = run.hidden_size, run.intermediate_size
    block = {
        "attn.gqkv_proj.weight": (4 * width, width),
        "attn.o_proj.weight": (width, width),
        "mlp.gate_up_proj.weight": (2 * inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    return {
        "embed_tokens.embedding_weight": (run.vocab_size, width),
        BUFFER: (width,),
        **{
            f"model.{stack}_level.core.layers.{layer}.{name}": shape
            for stack in "HL"
            for layer in range(run.layers_per_stack)
            for name, shape in block.items()
        },
        "lm_head.weight": (run.vocab_size, width),
    }


def exported_name(parameter: str) -> str:
    for old, new in _RENAMES.items():
        if parameter.startswith(old):
            return new + parameter.removeprefix(old)
    return parameter


def model_config(run: RunSettings) -> dict[str, Any]:
    return {
        "model_type": "hrm_text",
        "architectures": ["HrmTextForCausalLM"],
        "vocab_size": run.vocab_size,
        "hidden_size": run.hidden_size,
        "intermediate_size": run.intermediate_size,
        "num_hidden_layers": run.layers_per_stack,
        "num_attention_heads": run.num_heads,
        "num_key_value_heads": run.num_heads,
        "head_dim": run.hidden_size // run.num_heads,
        "H_cycles": run.H_cycles,
        "L_cycles": run.L_cycles,
        "L_bp_cycles": backpropagated_l_cycles(run.H_cycles, run.L_cycles, run.bp_max_steps),
        "max_position_embeddings": run.max_seq_len,
        "rms_norm_eps": run.norm_eps,
        "rope_theta": run.rope_theta,
        "initializer_range": run.embedding_std,
        "embedding_scale": 1 / run.embedding_std,
        "prefix_lm": run.attn_type == "prefixlm",
        "tie_word_embeddings": False,
    }


def backpropagated_l_cycles(h_cycles: int, l_cycles: int, steps: int) -> list[int]:
    """For each H cycle, how many of its L cycles get gradients. H is served first."""
    for_h = min(h_cycles, max(0, steps - 1))
    without_gradients = max(0, h_cycles * l_cycles - (steps - for_h))
    ends = range(l_cycles, (h_cycles + 1) * l_cycles, l_cycles)
    return [min(l_cycles, max(0, end - without_gradients)) for end in ends]


def adapt(
    folder: Path, index: dict[str, StoredTensor], settings: ExportSettings, sources: SourceFiles
) -> Export:
    run = read_run_settings(folder.parent, sources)
    if settings.use_ema and run.ema is None:
        raise InputError(
            f"{folder.parent / CONFIG}: this run was trained without EMA. "
            "For its raw weights, pass --ckpt-use-ema false."
        )
    uses_ema = run.ema is not None and settings.use_ema is not False
    dtype = settings.dtype or run.fwd_bwd_dtype
    if dtype not in get_args(Dtype):
        raise InputError(
            f"{folder.parent / CONFIG}: unknown fwd_bwd_dtype {dtype!r}. Pass --dtype."
        )
    weights, dropped = _choose_weights(folder, index, run, uses_ema)
    files, token_ids, prompt = export_tokenizer(folder.parent, run, settings, sources)

    def reference(ids: "Tensor", prefixes: list[int]) -> "Tensor":
        from tensorkiln.checkpoints.hrm.reference import forward
        from tensorkiln.checkpoints.readers.tensors import rounded

        return forward(run, lambda name: rounded(weights[name], dtype), ids, prefixes)

    files["config.json"] = json_file(model_config(run) | token_ids | {"dtype": dtype})
    files["generation_config.json"] = json_file(token_ids)
    notes = []
    if run.ema is None and settings.use_ema is None:
        notes.append("This run was trained without EMA, so these are its raw weights.")
    if unused := dropped.get(_NO_PLACE):
        notes.append(f"hrm_text has no place for {some(unused)}, which the release leaves out.")
    return Export(
        tensors={exported_name(name): stored for name, stored in weights.items()},
        dropped=dropped,
        files=files,
        uses_ema=uses_ema,
        dtype=dtype,
        notes=notes,
        reference=reference,
        prompt=prompt,
    )


def _choose_weights(
    folder: Path, index: dict[str, StoredTensor], run: RunSettings, uses_ema: bool
) -> tuple[dict[str, StoredTensor], dict[str, list[str]]]:
    """The stored tensor for each parameter, and the keys that are left over, by rule."""
    left = by_plain_name(index.items())
    weights, problems = {}, []
    dropped: dict[str, list[str]] = {}
    for name, shape in parameter_shapes(run).items():
        key = f"model.{name}"
        stored = left.pop(key, None)
        if stored and uses_ema and name != BUFFER:
            dropped.setdefault("raw weights, not used", []).append(stored.key)
            key = f"optim.state.{name}.param_ema"
            stored = left.pop(key, None)
        if stored is None:
            remedy = "; --ckpt-use-ema false takes the raw weights" * key.endswith("param_ema")
            problems.append(f"{key} is missing{remedy}")
        elif stored.shape != shape:
            problems.append(f"{key} has shape {list(stored.shape)}, not {list(shape)}")
        else:
            weights[name] = stored
    for key, stored in left.items():
        if rule := next((rule for rule, keys in _DROP_RULES.items() if keys.fullmatch(key)), None):
            dropped.setdefault(rule, []).append(stored.key)
        else:
            problems.append(f"{stored.key} is an unknown key")
    if problems:
        raise InputError(listing(f"{folder} is not the model that {CONFIG} describes:", problems))
    return weights, dropped
