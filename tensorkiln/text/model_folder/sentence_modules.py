"""What a sentence-transformers folder says to do before and after its model."""

from dataclasses import dataclass, field
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some

MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# In the order in which their vectors stand side by side.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"}
_PLAIN_TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}


@dataclass(frozen=True)
class SentenceModules:
    steps: list[Json]
    """From the tokens' states to one vector: a pooling, then dense layers and normalisations."""
    weights: list[str]
    """A file for each dense layer."""
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    """It stands before each text."""
    pools_prompt: bool = True
    chats: bool = False
    """Whether sentence-transformers would send the text through the chat template."""
    other_prompts: list[str] = field(default_factory=list)


def name_unused_modules(source: ModelSource, folder: str) -> None:
    if folder + MODULES in source.files:
        log.warning(
            "%s is a sentence-transformers model, and this cache holds each token's state. The "
            "pooling and settings in its %s are not used; --output pooled applies them.",
            source.name,
            MODULES,
        )


def read_sentence_modules(source: ModelSource, folder: str) -> SentenceModules | None:
    """None for any other folder. `folder` ends in a slash."""
    if folder + MODULES not in source.files:
        return None
    try:
        return _read(source, folder)
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"The sentence-transformers settings of {source.name} are incomplete ({error!r}). "
            f"Restore {MODULES} and the files that it names."
        ) from error


def _read(source: ModelSource, folder: str) -> SentenceModules:
    def refuse(what: str) -> InputError:
        return InputError(
            f"The {MODULES} of {source.name} calls for {what}, which tensorkiln does not apply. "
            "Use --output hidden for the states of the model alone."
        )

    def optional(*names: str) -> Json:
        found = [folder + name for name in names if folder + name in source.files]
        return source.json(found[0]) if found else {}

    modules = source.json_list(folder + MODULES)
    kinds = [_kind(module["type"]) for module in modules]
    odd = [kind for kind in kinds[2:] if kind not in ("Dense", "Normalize", "Dropout")]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"] or odd:
        raise refuse(f"the modules {some(kinds, 10)}")
    pooling = source.json(f"{folder}{modules[1]['path']}/config.json")
    modes = pooling.get("pooling_mode") or [m for key, m in _MODES.items() if pooling.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not set(modes) <= set(_MODES.values()):
        raise refuse(f"the pooling {some(modes)}")

    steps: list[Json] = [{"kind": "pooling", "modes": modes}]
    weights = []
    for kind, module in zip(kinds[2:], modules[2:], strict=True):
        path = f"{module['path']}/"
        config = source.json(f"{folder}{path}config.json") if kind == "Dense" else {}
        config = config or optional(f"{path}config.json")
        names = {config.get(f"module_{end}_name") for end in ("input", "output")}
        if names - {None, "sentence_embedding"}:
            raise refuse(f"a {kind} module on {some(sorted(filter(None, names)))}")
        if kind == "Normalize":
            steps.append({"kind": "normalise"})
        elif kind == "Dense":
            activation = config.get("activation_function", "torch.nn.Tanh")
            if not activation.startswith("torch.") or activation.split(".")[-1] not in _ACTIVATIONS:
                raise refuse(f"the activation {activation}")
            steps.append(_dense(config, activation.split(".")[-1]))
            safe = f"{folder}{path}model.safetensors"
            weights.append(safe if safe in source.files else f"{folder}{path}pytorch_model.bin")

    text, whole = (
        optional(*(f"sentence_{name}_config.json" for name in _FAMILIES)),
        optional(_SETTINGS),
    )
    if unapplied := _unapplied(text, whole):
        raise refuse(f"the settings {some(unapplied)}")
    prompts, default = whole.get("prompts") or {}, whole.get("default_prompt_name")
    return SentenceModules(
        steps,
        weights,
        max_length=int(text.get("max_seq_length") or 0) or None,
        lower_case=bool(text.get("do_lower_case")),
        prompt=prompts[default] if default else "",
        pools_prompt=pooling.get("include_prompt", True),
        chats="message" in (text.get("modality_config") or {}),
        other_prompts=[prompt for name, prompt in prompts.items() if prompt and name != default],
    )


def _kind(name: str) -> str:
    """A module's class, by its short name only if it is the library's own."""
    return name.split(".")[-1] if name.startswith("sentence_transformers.") else name


def _dense(config: Json, activation: str) -> Json:
    return {
        "kind": "dense",
        "shape": [config["out_features"], config["in_features"]],
        "bias": config.get("bias", True),
        "activation": activation,
        "residual": config.get("use_residual", False),
    }


def _unapplied(text: Json, whole: Json) -> list[str]:
    """The settings that would change the vector, and that we do not follow."""
    usual: dict[str, Any] = {
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
        "model_type": "SentenceTransformer",
    }
    found = [name for name, value in usual.items() if (text | whole).get(name, value) != value]
    if (text.get("modality_config") or {}).get("text", _PLAIN_TEXT) != _PLAIN_TEXT:
        found.append("modality_config")
    arguments = [f"{part}_{kind}" for part in ("model", "config") for kind in ("args", "kwargs")]
    others = (
        "tokenizer_args",
        "processor_kwargs",
        "processing_kwargs",
        "truncate_dim",
        "tokenizer_name_or_path",
    )
    return found + [name for name in (*arguments, *others) if (text | whole).get(name)]
