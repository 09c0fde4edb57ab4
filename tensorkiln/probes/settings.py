"""What to normalise. A model family is data: adding one needs no code."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tensorkiln.core.settings import Settings
from tensorkiln.core.wording import suggestion
from tensorkiln.probes.layouts import LAYOUTS
from tensorkiln.probes.manifest import REPORT_FOLDER

# A family's name becomes a folder and a partition key.
FamilyName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
MOST_PROMPTS = 100_000


class Family(Settings):
    root: Path
    """The folder that the recorder wrote."""
    layout: str
    """The recorder whose file format these snapshots have."""
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=4, max_length=4)]
    """The layers that play the roles early, middle, late and final."""
    variant: str
    """Stored in every item as `model_variant`."""
    timesteps: tuple[float, ...] | None = None
    """The denoising timesteps. Optional for a layout that records its own."""
    grid: Annotated[tuple[PositiveInt, ...], Field(min_length=3, max_length=3)] | None = None
    """A chunk's latent frames, height and width. Optional for such a layout too."""

    @property
    def files(self) -> Path:
        """The glob of its snapshots."""
        return self.root / LAYOUTS[self.layout].files

    @field_validator("layout")
    @classmethod
    def _known_layout(cls, layout: str) -> str:
        if layout not in LAYOUTS:
            raise ValueError(f"choose from {', '.join(LAYOUTS)}.{suggestion(layout, LAYOUTS)}")
        return layout

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not LAYOUTS[self.layout].self_describing and not (self.timesteps and self.grid):
            raise ValueError(f"the {self.layout} layout needs `timesteps` and `grid`")
        return self


_WAN: dict[str, Any] = {
    "layers": (7, 14, 22, 29),
    "variant": "dmd4",
    "timesteps": (1000, 937.5, 833.3333, 625),
    "grid": (3, 30, 52),
}
_BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "self_forcing": ("self_root", _WAN),
    "causal_forcing": ("causal_root", _WAN),
    "hy_worldplay": ("hy_root", {"layers": (13, 26, 40, 53), "variant": "ar4"}),
}


class ProbeSettings(Settings):
    output_root: Path
    """The dataset's folder."""
    self_root: Path | None = None
    """The folder of Self-Forcing snapshots."""
    causal_root: Path | None = None
    """The folder of Causal-Forcing snapshots."""
    hy_root: Path | None = None
    """The folder of HY-WorldPlay snapshots."""
    families: dict[FamilyName, Family] = Field(default_factory=dict)
    """Further model families, by name."""
    chunks: PositiveInt = 4
    """How many chunks of each clip to keep."""
    steps: PositiveInt = 4
    """How many denoising steps of each chunk to keep."""
    max_prompts: int | Literal["all"] = "all"
    """N requires prompts 0 to N-1 of every family; `all` takes those that every family has."""
    max_tokens: PositiveInt = 240
    """The recorder's limit on tokens, from which the regular grid of `coords` follows."""

    @field_validator("max_prompts", mode="before")
    @classmethod
    def _is_count_or_all(cls, value: object) -> object:
        if value != "all" and not (str(value).isdecimal() and 0 < int(str(value)) <= MOST_PROMPTS):
            raise ValueError(f"give a number from 1 to {MOST_PROMPTS:,}, or `all`")
        return value

    @model_validator(mode="after")
    def _has_families(self) -> Self:
        for name, (root_key, _) in _BUILT_IN.items():
            if name in self.families and getattr(self, root_key):
                raise ValueError(f"give either {root_key} or the family {name}, not both")
        if REPORT_FOLDER in self.families:
            raise ValueError(f"`{REPORT_FOLDER}` is the report's folder: rename that family")
        if not self.every_family():
            raise ValueError("give at least one of the snapshot roots: self, causal or hy")
        return self

    def every_family(self) -> dict[str, Family]:
        """The families in the manifest's order: built-in ones first."""
        built_in: dict[str, Family] = {
            name: Family(root=root, layout=name, **fields)
            for name, (root_key, fields) in _BUILT_IN.items()
            if (root := getattr(self, root_key))
        }
        return built_in | self.families
