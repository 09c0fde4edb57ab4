"""How many tokens a model can take."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# transformers maps other names, such as GPT-2's n_positions, to the first. T5's is no limit.
_LIMITS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")
# These count their positions from just above the pad token's id.
_COUNTING_FROM_THE_PAD = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet", "markuplm", "lilt", "esm"),
    *("altclip_text_model", "clap_text_model", "bridgetower_text_model", "prophetnet"),
}


def position_limit(config: PreTrainedConfig) -> int | None:
    """A table of positions ends. Rotary ones do not."""
    positions = _declared(config)
    if not positions or getattr(config, "rope_parameters", None):
        return None
    if config.model_type not in _COUNTING_FROM_THE_PAD:
        return positions
    return positions - max(2, int(getattr(config, "pad_token_id", None) or 0) + 1)


def trained_length(config: PreTrainedConfig) -> int | None:
    """Past it, unscaled rotary positions still run, but give states that were never trained."""
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return None
    kinds = [one for one in rope.values() if isinstance(one, dict)] or [rope]  # by kind of layer
    unscaled = all(one.get("rope_type", "default") in ("default", "llama3") for one in kinds)
    return _declared(config) if unscaled else None


def _declared(config: PreTrainedConfig) -> int | None:
    values = (getattr(config, name, None) for name in _LIMITS)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
