"""Which ways of batching are exact for which models. Anything unlisted gets padded batches."""

from typing import Any

from tensorkiln.text.recipe import Recipe

# From fastest to safest.
PATHS = ("tree", "prefix", "padded", "plain")

# Causal, and tokens meet only in attention that obeys the mask and the positions it is given.
_MASK_OBEYING = {
    *("gemma", "llama", "mistral"),
    *("qwen2", "qwen2_5_vl", "qwen2_5_vl_text", "qwen3", "qwen3_vl_text"),
}
# Causal, with a cache that several tokens can continue from.
_CAUSAL = _MASK_OBEYING | {"gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_moe"}
# These scale positions by the longest prompt in the batch.
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}


def fastest_path(config: dict[str, Any], recipe: Recipe) -> str:
    """`config` is the content of config.json."""
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) in _LENGTH_DEPENDENT_ROPE:
        return "plain"
    if recipe.padding == "masked" or recipe.output == "pooled":
        return "padded"
    both_ways = text.get("use_bidirectional_attention") or text.get("is_causal") is False
    if text.get("model_type") not in _CAUSAL or both_ways:
        return "padded"
    windowed = text.get("sliding_window") and text.get("use_sliding_window", True)
    mixed = set(text.get("layer_types") or ()) - {"full_attention"}
    return (
        "tree" if text["model_type"] in _MASK_OBEYING and not windowed and not mixed else "prefix"
    )
