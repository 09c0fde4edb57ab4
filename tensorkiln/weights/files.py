"""Which files hold a model's weights, and whether they are what their names say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.headers import read_header
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.wording import first_line, some

# Over the years, the libraries have put the variant in three places of an index's name.
_NAME = re.compile(
    r"(?:(?:diffusion_)?pytorch_)?model(?:\.(\w+))?\.(?:safetensors|bin)"
    r"(?:(?:\.(\w+))?\.index(?:\.(\w+))?\.json)?"
)
_VARIANTS = (None, "fp32", "bf16", "fp16")
_ANY_WEIGHTS = re.compile(r"(?!training_args|optimizer|scheduler).*\.(safetensors|bin|gguf)")
_SCALE = re.compile(r"scale|zero|absmax|quant|^SCB$", re.IGNORECASE)
UNQUANTISED = "Give the unquantised model, in bfloat16, float16 or float32."


class WeightFiles(NamedTuple):
    files: list[str]
    index_file: str | None


def find_weights(
    source: ModelSource, folder: str, config: dict[str, Any], stem: str = "model"
) -> WeightFiles:
    """As transformers chooses them, and else the most exact variant. `folder` ends in a slash."""
    chosen = config.get("transformers_weights") or _best_name(source, folder, stem)
    if not str(chosen).endswith(".json"):
        return WeightFiles([f"{folder}{chosen}"], None)
    parts = source.json(folder + chosen).get("weight_map")
    if not (parts and isinstance(parts, dict) and all(type(p) is str for p in parts.values())):
        raise InputError(f"{source.path(folder + chosen)} lists no weights. Restore the file.")
    return WeightFiles([folder + part for part in sorted(set(parts.values()))], folder + chosen)


def variant_of(name: str) -> str | None:
    """Such as fp16."""
    parts = _NAME.fullmatch(name)
    return next(filter(None, parts.groups()), None) if parts else None


def require_no_adapter(source: ModelSource, folder: str) -> None:
    """transformers applies one or not, by whether peft happens to be installed."""
    if f"{folder}adapter_config.json" in source.files:
        raise InputError(
            f"{source.name} has an adapter ({folder}adapter_config.json). Merge it into the "
            "weights with peft's merge_and_unload, and give the folder that you save that in."
        )


@contextmanager
def loading(what: str, library: str = "transformers") -> Iterator[None]:
    """The libraries raise errors of many kinds for a file that they cannot use."""
    try:
        yield
    except (MemoryError, PermissionError, KilnError):
        raise
    except Exception as error:
        raise InputError(
            f"Could not load {what}: {first_line(error)}.\nCheck that the files are whole, and "
            f"that this version of {library} knows the model without its own code."
        ) from error


def has_usual_name(file: str) -> bool:
    """Whether another loader, given only the folder, would choose this file or index too."""
    name = _NAME.fullmatch(Path(file).name)
    return bool(name and not any(name.groups()))


def name_unused_files(source: ModelSource, folder: str, used: list[str]) -> None:
    """A pipeline's root counts too: a LoRA is often left there."""
    if unused := sorted({*_all(source, folder), *_all(source, "")} - set(used)):
        log.warning(
            "%s: the weights come from %s. These files are not used: %s.",
            source.name,
            some(used, 1),
            some(unused),
        )


def require_plain_weights(paths: list[Path], config: dict[str, Any]) -> None:
    """Refuse a file that is something else or cut, and quantisation that nothing would undo."""
    dtypes: dict[str, str] = {}
    for path in paths:
        dtypes |= _dtypes(path)
    if is_quantised(config):
        return
    if packed := _packed(dtypes):
        raise InputError(
            f"The weights in {paths[0].parent} are quantised ({some(packed, 3)}), and config.json "
            f"has no quantization_config that says how to undo it. {UNQUANTISED}"
        )


def is_quantised(config: dict[str, Any]) -> bool:
    parts = (config, config.get("text_config"))
    return any(isinstance(one, dict) and one.get("quantization_config") for one in parts)


def _best_name(source: ModelSource, folder: str, stem: str) -> str:
    def rank(name: re.Match[str]) -> tuple[int, bool, bool]:
        variant = variant_of(name[0])
        order = _VARIANTS.index(variant) if variant in _VARIANTS else len(_VARIANTS)
        return order, ".safetensors" not in name[0], name[0].endswith(".json")

    inside = (file.removeprefix(folder) for file in source.files if file.startswith(folder))
    ours = (file for file in inside if file.startswith("diffusion_") == (stem != "model"))
    names = sorted(filter(None, map(_NAME.fullmatch, ours)), key=rank)
    ranks = {rank(name) for name in names[:2]}
    if names and len(ranks) == len(names[:2]):
        return names[0][0]
    others = _all(source, folder)
    if any(not file.endswith(".gguf") for file in others):
        remedy = f"It has {some(others)}: give that name to the one that holds this model."
    else:
        remedy = (
            f"GGUF is not read ({some(others)}). {UNQUANTISED}" if others else "Save them there."
        )
    raise InputError(f"{source.name} has no weights ({folder}{stem}.safetensors). {remedy}")


def _all(source: ModelSource, folder: str) -> list[str]:
    paths = (path for path in map(PurePosixPath, source.files) if _ANY_WEIGHTS.fullmatch(path.name))
    return [str(path) for path in paths if path.parent == PurePosixPath(folder)]


def _dtypes(path: Path) -> dict[str, str]:
    """Of each tensor, as safetensors spells them."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Finish copying the model, and run again.")
    with path.open("rb") as file:
        content = describe(file.read(HEAD_BYTES))
    is_safetensors = path.suffix == ".safetensors"
    fitting = ("a safetensors file",) if is_safetensors else ("a zip archive", "a pickle")
    if content is None or content.name not in fitting:
        remedies = {
            "a GGUF file": UNQUANTISED,
            "a safetensors file": "Rename it to model.safetensors.",
            **dict.fromkeys(
                ["a zip archive", "a pickle"], "If torch saved it, rename it to pytorch_model.bin."
            ),
        }
        what = content.name if content else "something else"
        remedy = content and (content.remedy or remedies.get(content.name))
        raise InputError(
            f"{path} is {what}, not {'a safetensors' if is_safetensors else 'a torch'} file. "
            + (remedy or "Copy or download it again.")
        )
    if not is_safetensors:
        return _pickled_dtypes(path)
    header = read_header(path)
    try:
        if header and header.file_bytes == path.stat().st_size:
            return {name: str(tensor["dtype"]) for name, tensor in header.tensors.items()}
    except (KeyError, TypeError, IndexError):
        pass
    raise InputError(f"{path} is cut short or damaged. Copy or download it again.")


def _pickled_dtypes(path: Path) -> dict[str, str]:
    import torch

    try:
        tensors = torch.load(path, "meta", weights_only=True)
        return {
            name: f"{'F' if one.is_floating_point() else 'I'}{8 * one.element_size()}"
            for name, one in tensors.items()
            if isinstance(one, torch.Tensor)
        }
    except Exception as error:  # torch raises many kinds
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({first_line(error)}). Copy it again, "
            "or save the weights as safetensors."
        ) from error


def _packed(dtypes: dict[str, str]) -> list[str]:
    """Matrices of integers, and the scales beside those of 8-bit floats, which alone are fine."""
    integers = [k for k, dtype in dtypes.items() if k.endswith("weight") and dtype[0] in "IU"]
    narrow = {k.rpartition(".")[0] for k, dtype in dtypes.items() if re.match("F[468](_|$)", dtype)}
    narrow |= {key.rpartition(".")[0] for key in integers}
    parts = ((key, *key.replace(".weight.", ".").rpartition(".")[::2]) for key in dtypes)
    scales = [key for key, module, leaf in parts if module in narrow and _SCALE.search(leaf)]
    return sorted(scales) or sorted(integers)
