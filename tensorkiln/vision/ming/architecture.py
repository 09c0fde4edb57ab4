"""What `config.json` says of the vision encoder."""

import math
from typing import Self

from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing

CONFIG = "config.json"

_SUPPORTED = "Only the tower of Ming-flash-omni-2.0 (qwen3_moe_vit) is supported: give that model."
_OLDER_TOWER = "qwen2_5_vit"
_OTHER_NAMES = {
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "depth",
    "in_chans": "in_channels",
    "spatial_patch_size": "patch_size",
}
# The tower is built with the first value. The others mean the same.
_FIXED: dict[str, tuple[object, ...]] = {
    "rope_theta": (10_000,),
    "rope_type": ("axial", "default"),
    "partial_rotary_factor": (1,),
    "layer_norm_eps": (1e-6,),
    "disable_merger_proj": (False,),
}
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
# transformers writes most of these into every config. None reaches the embeds.
_WITHOUT_EFFECT = """
    add_cross_attention architectures attn_implementation auto_map bad_words_ids
    begin_suppress_tokens bos_token_id chunk_size_feed_forward cross_attention_hidden_size
    decoder_start_token_id deepstack_visual_indexes diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size eos_token_id exponential_decay_length_penalty finetuning_task
    forced_bos_token_id forced_eos_token_id id2label initializer_range is_decoder is_encoder_decoder
    label2id length_penalty max_length min_length model_type no_repeat_ngram_size num_beam_groups
    num_beams num_return_sequences output_attentions output_hidden_states output_scores pad_token_id
    prefix problem_type pruned_heads remove_invalid_values repetition_penalty return_dict
    return_dict_in_generate sep_token_id suppress_tokens task_specific_params temperature
    tf_legacy_loss tie_encoder_decoder tie_word_embeddings tokenizer_class tokens_per_second top_k
    top_p torch_dtype torchscript transformers_version typical_p use_bfloat16
"""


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


def read_architecture(model: ModelSource) -> Architecture:
    config = model.json(CONFIG)
    if not all(isinstance(config.get(part), dict) for part in ("vision_config", "llm_config")):
        raise InputError(f"{model.name}/{CONFIG} lacks vision_config or llm_config. {_SUPPORTED}")
    given = _vision_settings(config)
    tower = given.get("model_type") or (_OLDER_TOWER if "fullatt_block_indexes" in given else "")
    if tower and not str(tower).startswith("qwen3"):
        known = ", Ming's older one with windowed attention" if tower == _OLDER_TOWER else ""
        raise InputError(f"{model.name} has the vision tower {tower}{known}. {_SUPPORTED}")
    problems = [
        f"{key} is {given[key]!r}, and the tower is built with {values[0]!r}"
        for key, values in _FIXED.items()
        if given.get(key, values[0]) not in values
    ]
    for other, name in _OTHER_NAMES.items():
        if other in given and given.setdefault(name, given[other]) != given[other]:
            problems.append(f"{other} is {given[other]!r}, and {name} is {given[name]!r}")
    if problems:
        headline = f"{model.name}/{CONFIG}: its vision_config cannot be followed. {_SUPPORTED}"
        raise InputError(listing(headline, problems))
    given["llm_hidden_size"] = config["llm_config"].get("hidden_size")
    given["mlp_depth"] = config.get("mlp_depth")
    try:
        return Architecture(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        headline = f"{model.name}/{CONFIG} has wrong settings. Correct them:"
        raise InputError(listing(headline, invalid_fields(error))) from None


def unknown_vision_settings(model: ModelSource) -> list[str]:
    known = {*Architecture.model_fields, *_OTHER_NAMES, *_FIXED, *_WITHOUT_EFFECT.split()}
    given = _vision_settings(model.json(CONFIG))
    return [key for key in given if key not in known and not key.startswith("_")]


def _vision_settings(config: Json) -> Json:
    """Those that are set, with the rotary embedding's among them."""
    given = dict(config["vision_config"])
    for section in _ROPE_SECTIONS:
        if isinstance(given.get(section), dict):
            rope = given.pop(section)
            given |= {"rope_type" if key == "type" else key: value for key, value in rope.items()}
    return {key: value for key, value in given.items() if value is not None}
