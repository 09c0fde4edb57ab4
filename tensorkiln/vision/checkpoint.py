"""The vision encoder's share of a Ming-Omni checkpoint, read without torch."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash
from pydantic import BaseModel, PositiveInt, ValidationError, model_validator
from safetensors import SafetensorError, safe_open

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.headers import DTYPE_OF_CODE, FLOATS, read_header
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing
from tensorkiln.vision.preprocessing import Preprocessing
from tensorkiln.vision.settings import MediaSettings

CONFIG = "config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_WANTED = re.compile(r"vision\.(?!(deepstack_)?merger_list\.)|linear_proj\.")
_OTHER_SPELLINGS = {
    ".attn.qkv_proj.": ".attn.qkv.",
    ".attn.out_proj.": ".attn.proj.",
    "vision.merger.ln_q.": "vision.merger.norm.",
    "vision.merger.mlp.0.": "vision.merger.linear_fc1.",
    "vision.merger.mlp.2.": "vision.merger.linear_fc2.",
    "linear_proj.proj.": "linear_proj.",
}
_READ_BYTES = 4 << 20


class Architecture(BaseModel, frozen=True):
    """The settings that reach the embeds. The defaults are the released model's."""

    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    in_channels: PositiveInt = 3
    num_position_embeddings: PositiveInt = 2304
    hidden_act: str = "gelu_pytorch_tanh"
    out_hidden_size: PositiveInt = 4096
    llm_hidden_size: PositiveInt = 4096
    mlp_depth: PositiveInt = 2

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        # The rotary embedding turns pairs of values, along two axes.
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of 4 * num_heads")
        return self

    @property
    def patch_shape(self) -> tuple[int, int, int, int]:
        return self.in_channels, self.temporal_patch_size, self.patch_size, self.patch_size

    @property
    def patch_values(self) -> int:
        return math.prod(self.patch_shape)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner, output = self.hidden_size, self.intermediate_size, self.llm_hidden_size
        merged = width * self.spatial_merge_size**2
        layers: dict[str, tuple[int, ...]] = {
            "vision.patch_embed.proj": (width, *self.patch_shape),
            "vision.merger.norm": (width,),
            "vision.merger.linear_fc1": (merged, merged),
            "vision.merger.linear_fc2": (self.out_hidden_size, merged),
            "linear_proj.0": (output, self.out_hidden_size),
        }
        for index in range(1, self.mlp_depth):
            layers[f"linear_proj.{2 * index}"] = (output, output)
        for index in range(self.depth):
            layers |= {
                f"vision.blocks.{index}.norm1": (width,),
                f"vision.blocks.{index}.attn.qkv": (3 * width, width),
                f"vision.blocks.{index}.attn.proj": (width, width),
                f"vision.blocks.{index}.norm2": (width,),
                f"vision.blocks.{index}.mlp.linear_fc1": (inner, width),
                f"vision.blocks.{index}.mlp.linear_fc2": (width, inner),
            }
        return {
            "vision.pos_embed.weight": (self.num_position_embeddings, width),
            **{f"{layer}.weight": shape for layer, shape in layers.items()},
            **{f"{layer}.bias": shape[:1] for layer, shape in layers.items()},
        }


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    """Its name in the file, which may be another spelling of ours."""
    dtype: str
    shape: tuple[int, ...]
    byte_range: range


def _invalid_config(model: ModelSource, file: str, error: ValidationError) -> InputError:
    problems = invalid_fields(error)
    return InputError(listing(f"{model.name}/{file} has wrong settings. Mend them:", problems))


def read_architecture(model: ModelSource) -> Architecture:
    config = model.json(CONFIG)
    if not all(isinstance(config.get(part), dict) for part in ("vision_config", "llm_config")):
        raise InputError(
            f"{model.name}/{CONFIG} lacks vision_config or llm_config. Give a Ming-Omni checkpoint."
        )
    settings = config["vision_config"] | {
        "llm_hidden_size": config["llm_config"].get("hidden_size"),
        "mlp_depth": config.get("mlp_depth"),
    }
    try:
        return Architecture(**{key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        raise _invalid_config(model, CONFIG, error) from None


def read_preprocessing(
    model: ModelSource, architecture: Architecture, settings: MediaSettings
) -> Preprocessing:
    if architecture.in_channels != 3:
        raise InputError(f"{model.name} does not take RGB: its in_channels is not 3.")
    config = model.json(PREPROCESSOR_CONFIG)
    taken = ("image_mean", "image_std", "min_pixels", "max_pixels")
    chosen = settings.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
    try:
        rules = Preprocessing(
            **{name: config[name] for name in taken if config.get(name) is not None} | chosen,
            patch_size=architecture.patch_size,
            temporal_patch_size=architecture.temporal_patch_size,
            merge_size=architecture.spatial_merge_size,
        )
    except ValidationError as error:
        raise _invalid_config(model, PREPROCESSOR_CONFIG, error) from None
    # A limit that the user gave wins over the default at the other end.
    values = rules.model_dump()
    for least, most in (("min_pixels", "max_pixels"), ("video_min_pixels", "video_max_pixels")):
        if values[most] and values[least] > values[most]:
            values[least] = values[most] = chosen.get(least, values[most])
    return Preprocessing(**values)


def weight_files(model: ModelSource) -> list[str]:
    """The names of the files that hold our tensors. The others need not exist."""
    if INDEX not in model.files:
        return [SINGLE_FILE]
    weight_map = model.json(INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{model.name}/{INDEX} has no weight_map. Download it again.")
    return sorted({str(name) for key, name in weight_map.items() if _WANTED.match(key)})


def find_tensors(model: ModelSource, architecture: Architecture) -> dict[str, StoredTensor]:
    """Where each weight lies. Refuses any that is missing, unknown, misshapen or repeated."""
    shapes = architecture.tensor_shapes()
    tensors: dict[str, StoredTensor] = {}
    problems = []
    for file in weight_files(model):
        for tensor in _wanted_tensors(model.path(file)):
            name = tensor.key
            for spelling, ours in _OTHER_SPELLINGS.items():
                name = name.replace(spelling, ours)
            if name not in shapes:
                problems.append(f"{tensor.key} in {file} is unknown")
            elif name in tensors:
                problems.append(f"{tensor.key} in {file} repeats {tensors[name].key}")
            elif tensor.shape != shapes[name]:
                problems.append(
                    f"{tensor.key} has shape {list(tensor.shape)}, not {list(shapes[name])}"
                )
            elif DTYPE_OF_CODE.get(tensor.dtype) not in FLOATS:
                problems.append(f"{tensor.key} is quantised ({tensor.dtype})")
            tensors[name] = tensor
    problems += [f"{name} is missing" for name in sorted(shapes.keys() - tensors.keys())]
    if problems:
        headline = f"{model.name}: the weights do not fit {CONFIG}. Take both from one checkpoint."
        raise InputError(listing(headline, problems))
    return tensors


def _wanted_tensors(file: Path) -> Iterable[StoredTensor]:
    if not file.is_file():
        raise InputError(f"{file} is missing, and holds vision weights. Download it.")
    header = None
    # The library validates the file, but does not tell where a tensor lies.
    with suppress(SafetensorError), safe_open(file, framework="numpy"):
        header = read_header(file)
    if header is None:
        raise InputError(f"{file} is cut short, or is not a safetensors file. Download it again.")
    for key, entry in header.tensors.items():
        if _WANTED.match(key):
            start, end = (header.data_start + offset for offset in entry["data_offsets"])
            yield StoredTensor(file, key, entry["dtype"], tuple(entry["shape"]), range(start, end))


def digest_weights(tensors: Mapping[str, StoredTensor]) -> str:
    """Of these tensors alone: a new language model, file layout or spelling changes nothing."""
    digests = {}
    for name, tensor in tensors.items():
        digest = xxhash.xxh3_128(tensor.dtype.encode())
        with tensor.file.open("rb") as stream:
            stream.seek(tensor.byte_range.start)
            for start in tensor.byte_range[::_READ_BYTES]:
                digest.update(stream.read(min(_READ_BYTES, tensor.byte_range.stop - start)))
        digests[name] = digest.hexdigest()
    return digest_json(digests)
