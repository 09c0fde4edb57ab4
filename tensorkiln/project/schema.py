"""What `tensorkiln.yaml` may hold."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from tensorkiln.core.settings import Settings
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.vision.settings import MediaSettings

# A name becomes an asset group, and part of its jobs' names.
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]


class Mirroring(Settings):
    """A cache in a project follows its sources, where the command only adds to it."""

    prune: bool = True
    max_removed: NonNegativeInt | Literal["auto"] | None = "auto"


class EmbeddingsEntry(Mirroring, EmbedSettings):
    pass


class MediaEntry(Mirroring, MediaSettings):
    pass


class Compute(Settings):
    processes: PositiveInt | Literal["auto"] = "auto"
    """Processes on a node. Auto: one per GPU, and 1 on a CPU."""
    devices: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The GPUs to use. Default: all that are visible."""
    restarts: NonNegativeInt = 0
    """How often torchrun starts the processes again after one dies."""
    python: Path | None = None
    """Another interpreter, with tensorkiln installed, to run the encoder in."""
    pool: Name = "tensorkiln_gpu"
    """The Dagster concurrency pool of the steps that run an encoder."""


class Sensors(Settings):
    running: bool = True
    """Whether they are on when Dagster first sees them."""
    quiet_seconds: NonNegativeFloat = 10
    """How long the sources must stay unchanged before they are read."""
    interval_seconds: PositiveInt = 5
    """The time between two looks."""


class ProjectFile(Settings):
    format: Literal[1] = 1
    embeddings: dict[Name, EmbeddingsEntry] = Field(default={})
    media: dict[Name, MediaEntry] = Field(default={})
    probes: dict[Name, ProbeSettings] = Field(default={})
    compute: Compute = Compute()
    sensors: Sensors = Sensors()


# Each section of pipelines, and the key that names an entry's output folder.
SECTIONS = {
    "embeddings": "out",
    "media": "out",
    "probes": "output_root",
}
