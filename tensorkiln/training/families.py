"""The text caches of each pipeline, and how its `encode_prompt` puts them together."""

from typing import Literal, NamedTuple


class PipelineFamily(NamedTuple):
    side_by_side: tuple[str, ...] = ()
    """CLIP recipes, whose states are joined along their width."""
    main: str | None = None
    """The recipe that `max_sequence_length` is for. Its states follow those."""
    pooled: tuple[str, ...] = ()
    lengths: Literal["fixed", "zeros", "mask", "list"] = "fixed"
    """How a batch holds prompts of several lengths."""
    ids: Literal["none", "sizes", "zeros", "positions"] = "none"

    @property
    def recipes(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.side_by_side, self.main, *self.pooled])))


_SD3_CLIPS = ("sd3-clip-l", "sd3-clip-g")
FAMILIES = {
    "sd": PipelineFamily(("sd-clip",)),
    "sdxl": PipelineFamily(("sdxl-clip-l", "sdxl-clip-g"), pooled=("sdxl-clip-g",), ids="sizes"),
    "sd3": PipelineFamily(_SD3_CLIPS, "sd3-t5", _SD3_CLIPS),
    "flux": PipelineFamily(main="flux-t5", pooled=("flux-clip",), ids="zeros"),
    "flux2-klein": PipelineFamily(main="flux2-klein", ids="positions"),
    "qwen-image": PipelineFamily(main="qwen-image", lengths="mask"),
    "z-image": PipelineFamily(main="z-image", lengths="list"),
    "wan": PipelineFamily(main="wan", lengths="zeros"),
}
