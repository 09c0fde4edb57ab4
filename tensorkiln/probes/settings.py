"""What to normalise. A model family is data: adding one needs no code."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tensorkiln.core.settings import Settings
from tensorkiln.core.wording import suggestion
from tensorkiln.probes.read.manifest import MANIFEST, REPORT_FOLDER, ROLES, is_role
from tensorkiln.probes.snapshots.layouts import LAYOUTS, RECORDED

# A family's name becomes a folder and a partition key.
FamilyName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
DEFAULT_CHUNKS = DEFAULT_STEPS = 4
"""For the layouts whose files do not list their own."""
MOST_PROMPTS = 100_000


class SnapshotFamily(Settings):
    root: Path
    """The folder that the recorder wrote."""
    layout: str
    """The recorder whose file format these snapshots have."""
    layers: tuple[NonNegativeInt, ...] | dict[str, NonNegativeInt] = ()
    """Layer numbers by name. In a list, four are early, middle, late and final, and any other
    count layer_N."""
    variant: str | None = None
    """Stored in every item as `model_variant`."""
    timesteps: tuple[float, ...] | None = None
    """The denoising timesteps. Optional for a layout that records its own."""
    grid: Annotated[tuple[PositiveInt, ...], Field(min_length=3, max_length=3)] | None = None
    """A chunk's latent frames, height and width. Optional for such a layout too."""

    @property
    def files(self) -> Path:
        """The glob of its snapshots."""
        return self.root / LAYOUTS[self.layout].files

    @property
    def roles(self) -> dict[str, int]:
        """Its layers, by the names that the dataset has for them."""
        if isinstance(self.layers, dict):
            return self.layers
        if len(self.layers) == len(ROLES):
            return dict(zip(ROLES, self.layers, strict=True))
        return {f"layer_{layer}": layer for layer in self.layers}

    @field_validator("layout")
    @classmethod
    def _known_layout(cls, layout: str) -> str:
        if layout not in LAYOUTS:
            raise ValueError(f"choose from {', '.join(LAYOUTS)}.{suggestion(layout, LAYOUTS)}")
        return layout

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.layout == RECORDED:
            if stray := sorted({"layers", "timesteps", "grid"} & self.model_fields_set):
                raise ValueError(f"drop {', '.join(stray)}: recorded snapshots have their own")
        elif not self.layers or self.variant is None:
            raise ValueError(f"the {self.layout} layout needs `layers` and `variant`")
        if len(self.roles) < len(self.layers) or not all(map(is_role, self.roles)):
            raise ValueError("give each layer once, and a line of text as each name")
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
    recorded: list[Path] = Field(default=[])
    """Folders that a `Recorder` wrote. Each is a family, named after the folder."""
    self_root: Path | None = None
    """The folder of Self-Forcing snapshots."""
    causal_root: Path | None = None
    """The folder of Causal-Forcing snapshots."""
    hy_root: Path | None = None
    """The folder of HY-WorldPlay snapshots."""
    families: dict[FamilyName, SnapshotFamily] = Field(default_factory=dict)
    """Further model families, by name."""
    chunks: PositiveInt | None = None
    """How many chunks of each clip to keep. Default: all of a recorded folder, and otherwise 4."""
    steps: PositiveInt | None = None
    """How many steps of each chunk to keep. Default: all of a recorded folder, and otherwise 4."""
    max_prompts: int | Literal["all"] = "all"
    """N requires prompts 0 to N-1 of every family; `all` takes those that every family has."""
    max_tokens: PositiveInt = 240
    """The limit on tokens that Self-Forcing or Causal-Forcing snapshots were recorded with."""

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
            raise ValueError(
                "no snapshots are given. Pass --recorded FOLDER for a Recorder's, or --self-root, "
                "--causal-root or --hy-root"
            )
        return self

    @model_validator(mode="after")
    def _recorded_names_are_free(self) -> Self:
        built_in = [name for name, (root_key, _) in _BUILT_IN.items() if getattr(self, root_key)]
        taken = {plain_name(name): f"the family {name}" for name in [*built_in, *self.families]}
        taken |= {plain_name(name): f"the dataset's {name}" for name in (REPORT_FOLDER, MANIFEST)}
        for folder in self.recorded:
            if (name := plain_name(_name_of(folder))) in taken:
                raise ValueError(
                    f"the name of {folder} clashes with {taken[name]}. Give each folder once, "
                    "and rename this one or give a link to it"
                )
            taken[name] = f"that of {folder}"
        return self

    def every_family(self) -> dict[str, SnapshotFamily]:
        """The families in the manifest's order: built-in ones first."""
        built_in: dict[str, SnapshotFamily] = {
            name: SnapshotFamily(root=root, layout=name, **fields)
            for name, (root_key, fields) in _BUILT_IN.items()
            if (root := getattr(self, root_key))
        }
        recorded = {
            _name_of(root): SnapshotFamily(root=root, layout=RECORDED) for root in self.recorded
        }
        return built_in | self.families | recorded

    def moments(self, family: SnapshotFamily) -> tuple[int | None, int | None]:
        """How many chunks and steps of this family to keep. None is all."""
        if family.layout == RECORDED:
            return self.chunks, self.steps
        return self.chunks or DEFAULT_CHUNKS, self.steps or DEFAULT_STEPS


def _name_of(folder: Path) -> str:
    """Without what a partition key cannot hold, and what would hide the family's folder."""
    # A copy by way of a Mac may store an accent apart from its letter.
    name = unicodedata.normalize("NFC", os.path.basename(os.path.abspath(folder)))
    return re.sub(r"^[.-]|\.{2,}|[^\w.-]", "_", name) or "_"


def plain_name(family: str) -> str:
    """As an asset's key can hold it, and as a file system that ignores case compares it."""
    return re.sub(r"[^a-z0-9_]", lambda match: _spelled(match[0]), family.lower())


def _spelled(character: str) -> str:
    return "_" if character.isascii() else f"u{ord(character):x}"
