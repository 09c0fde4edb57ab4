"""The vision encoder's weights in a Ming-Omni checkpoint, found without torch."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import DTYPE_OF_CODE, FLOATS, Header, read_header
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.wording import listing, some
from tensorkiln.media.formats.parts import blocks
from tensorkiln.vision.ming.architecture import CONFIG, Architecture

SINGLE_FILE = "model.safetensors"

_INDEX = "model.safetensors.index.json"
_VARIANT = re.compile(r"model\.([\w-]+\.safetensors|safetensors\.(index\.\w+|\w+\.index)\.json)")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".safetensors")
_ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_OURS = r"(vision\.(?!(deepstack_)?merger_list\.)|linear_proj\.)"
# A wrapper's prefix is matched too, so that such a weight is refused and not passed over.
_WANTED = re.compile(rf"((base_model|model|module|_orig_mod)\.)*{_OURS}")
_QUANTISATION = re.compile(r"scale|zero_point|qweight|qzeros|absmax|quant_|_packed|\.SCB$")
_OTHER_SPELLINGS = {
    ".attn.qkv_proj.": ".attn.qkv.",
    ".attn.out_proj.": ".attn.proj.",
    "vision.merger.ln_q.": "vision.merger.norm.",
    "vision.merger.mlp.0.": "vision.merger.linear_fc1.",
    "vision.merger.mlp.2.": "vision.merger.linear_fc2.",
    "linear_proj.proj.": "linear_proj.",
}


@dataclass(frozen=True)
class TowerTensor:
    file: Path
    key: str
    """Its name in the file, which may be another spelling of ours."""
    dtype: str
    shape: tuple[int, ...]
    byte_range: range


def find_tensors(model: ModelSource, architecture: Architecture) -> dict[str, TowerTensor]:
    """Where each weight lies. Refuses any that is missing, unknown, misshapen or repeated."""
    _require_no_adapter(model)
    shapes = architecture.tensor_shapes()
    found = [tensor for file in _weight_files(model) for tensor in _tensors_in(model.path(file))]
    _require_plain_floats(model, found)
    tensors: dict[str, TowerTensor] = {}
    problems = []
    for tensor in found:
        name = tensor.key
        for spelling, ours in _OTHER_SPELLINGS.items():
            name = name.replace(spelling, ours)
        if name not in shapes:
            problems.append(f"{tensor.key} in {tensor.file.name} is unknown")
        elif name in tensors:
            problems.append(f"{tensor.key} in {tensor.file.name} repeats {tensors[name].key}")
        elif tensor.shape != shapes[name]:
            problems.append(
                f"{tensor.key} has shape {list(tensor.shape)}, not {list(shapes[name])}"
            )
        tensors[name] = tensor
    problems += [f"{name} is missing" for name in sorted(shapes.keys() - tensors.keys())]
    if problems:
        headline = f"{model.name}: the weights do not fit {CONFIG}. Take both from one checkpoint."
        raise InputError(listing(headline, problems))
    if blank := [f"{tensor.key} in {tensor.file.name}" for tensor in found if _is_blank(tensor)]:
        headline = f"{model.name}: these weights are all zeros. Copy or download their files again."
        raise InputError(listing(headline, blank))
    return tensors


def unused_weight_files(model: ModelSource) -> list[str]:
    chosen, *others = _weight_sets(model)
    return [f"{file}, since {chosen} comes first" for file in others]


def digest_weights(tensors: Mapping[str, TowerTensor]) -> str:
    """Of these tensors alone: a new language model, file layout or spelling changes nothing."""
    digests = {}
    for name, tensor in tensors.items():
        digest = xxhash.xxh3_128(tensor.dtype.encode())
        with tensor.file.open("rb") as stream:
            for block in blocks(stream, tensor.byte_range):
                digest.update(block)
        digests[name] = digest.hexdigest()
    return digest_json(digests)


def _weight_sets(model: ModelSource) -> list[str]:
    """Each file or index that stands for all the weights, the one that transformers takes first."""
    plain = [file for file in (SINGLE_FILE, _INDEX) if file in model.files]
    if len(plain) == 2 and SINGLE_FILE in _weight_map(model, _INDEX).values():
        plain = [_INDEX]
    variants = [file for file in model.files if _VARIANT.fullmatch(file)]
    if plain or len(variants) == 1:
        return plain + variants
    if variants:
        raise InputError(
            f"{model.name} has several variants of its weights: {some(variants)}. "
            "Give a folder that holds just one."
        )
    others = [file for file in model.files if file.endswith(_OTHER_WEIGHTS) and "/" not in file]
    raise InputError(
        f"{model.name} has neither {SINGLE_FILE} nor {_INDEX}"
        + (f", only {some(others)}" if others else "")
        + ". Finish copying it, or save the model with `save_pretrained`."
    )


def _weight_files(model: ModelSource) -> list[str]:
    """The names of the files that hold our tensors. The others need not exist."""
    if not (chosen := _weight_sets(model)[0]).endswith(".json"):
        return [chosen]
    weight_map = _weight_map(model, chosen)
    return sorted({file for key, file in weight_map.items() if _WANTED.match(key)})


def _weight_map(model: ModelSource, index: str) -> dict[str, str]:
    weight_map = model.json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{model.name}/{index} has no weight_map. Download it again.")
    return {key: str(file) for key, file in weight_map.items()}


def _tensors_in(file: Path) -> Iterator[TowerTensor]:
    header = _header(file)
    for key, entry in header.tensors.items():
        if _WANTED.match(key):
            start, end = (header.data_start + offset for offset in entry["data_offsets"])
            yield TowerTensor(file, key, entry["dtype"], tuple(entry["shape"]), range(start, end))


def _header(file: Path) -> Header:
    if not file.is_file():
        raise InputError(f"{file} is missing, and holds vision weights. Download it.")
    with file.open("rb") as stream:
        content = describe(stream.read(HEAD_BYTES))
    # The library validates the file, but does not tell where a tensor lies.
    with suppress(SafetensorError), safe_open(file, "numpy", backend="pread"):
        if header := read_header(file):
            return header
    if content is None or "safetensors" in content.name:
        raise InputError(f"{file} is cut short or damaged. Copy or download it again.")
    remedy = content.remedy or "Save the weights as safetensors."
    raise InputError(f"{file} is not a safetensors file: it is {content.name}. {remedy}")


def _require_no_adapter(model: ModelSource) -> None:
    """transformers would apply one that lies beside the weights."""
    if _ADAPTER_CONFIG not in model.files and _ADAPTER not in model.files:
        return
    if _ADAPTER not in model.files or any(_tensors_in(model.path(_ADAPTER))):
        raise InputError(
            f"{model.name} holds a PEFT adapter that may change the vision tower, and adapters are "
            "not applied. Merge it with `merge_and_unload()`, and give the saved result."
        )


def _require_plain_floats(model: ModelSource, tensors: list[TowerTensor]) -> None:
    quantised = [
        f"{tensor.key} ({tensor.dtype})"
        for tensor in tensors
        if DTYPE_OF_CODE.get(tensor.dtype) not in FLOATS or _QUANTISATION.search(tensor.key)
    ]
    if quantised:
        headline = (
            f"{model.name}: the vision weights are quantised, which is not supported. "
            "Give a checkpoint whose tower is in bfloat16, float16 or float32."
        )
        raise InputError(listing(headline, quantised))


def _is_blank(tensor: TowerTensor) -> bool:
    """As an unfinished download leaves it. A bias may be zero; a trained matrix or scale is not."""
    if tensor.key.endswith(".bias"):
        return False
    with tensor.file.open("rb") as stream:
        return not any(block.strip(b"\0") for block in blocks(stream, tensor.byte_range))
