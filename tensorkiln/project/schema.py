"""What `tensorkiln.yaml` may hold."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Tag,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from tensorkiln.checkpoints.settings import SeriesSettings
from tensorkiln.core.settings import Settings
from tensorkiln.pipelines import PIPELINES
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.project.lineage import ReleaseReference
from tensorkiln.text.recipes.named import RECIPES
from tensorkiln.text.recipes.settings import RecipeSettings
from tensorkiln.training.settings import PrepareSettings

# A name becomes an asset group, and part of its jobs' names.
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]

_REFUSED_SBATCH_FLAGS = {
    **dict.fromkeys(
        ["--output", "--error", "--open-mode", "--chdir", "--export", "--ntasks-per-node"],
        "tensorkiln has to set it",
    ),
    "--cpus-per-gpu": "give --cpus-per-task, the cores of a node",
    "--clusters": "set SLURM_CLUSTERS, which squeue and scancel follow too",
}


class CacheEntry(Settings):
    """A cache in a project follows its sources, where the command only adds to it."""

    model: Annotated[
        Annotated[str, Tag("name")] | Annotated[ReleaseReference, Tag("reference")],
        Discriminator(lambda given: "reference" if isinstance(given, dict | Settings) else "name"),
    ]
    prune: bool = True
    max_removed: NonNegativeInt | Literal["auto"] | None = "auto"
    rebuild: Literal["ask", "auto"] = Field("ask", exclude=True)
    """Whether another model or recipe needs `--rebuild`. It decides no tensor."""


class SetEntry(PrepareSettings):
    rebuild: Literal["ask", "auto"] = Field("ask", exclude=True)
    """Whether another model or other buckets need `--rebuild`."""


class Compute(Settings):
    launcher: Literal["local", "slurm"] = "local"
    """Where encoders run: on this machine, or in a Slurm job."""
    processes: PositiveInt | Literal["auto"] = "auto"
    """Processes on a node. Auto: one per GPU, or per `tp_size` GPUs, and 1 on a CPU."""
    devices: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The GPUs to use. Default: all that are visible."""
    restarts: NonNegativeInt = 0
    """How often torchrun starts the processes again after one dies."""
    python: Path | None = None
    """Another interpreter, with tensorkiln installed, to run the encoder in."""
    pool: Name = "tensorkiln_gpu"
    """The Dagster concurrency pool of the steps that run an encoder."""
    nodes: PositiveInt = 1
    """Slurm: how many nodes to ask for."""
    gpus_per_node: NonNegativeInt = 0
    """Slurm: the GPUs to ask for on each."""
    partition: str | None = None
    """Slurm: the partition. Default: the cluster's."""
    time: str | None = None
    """Slurm: a job's time limit, in quotes, since YAML reads 12:00:00 as the number 43200."""
    sbatch_flags: list[str] = Field(default=[])
    """Slurm: more flags, such as --account=lab or --mem=200G."""

    @field_validator("time")
    @classmethod
    def _as_slurm_takes_it(cls, time: str | None) -> str | None:
        if time is not None and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
            raise ValueError('give minutes, or a time such as "4:00:00" or "2-00:00:00"')
        return time

    @field_validator("sbatch_flags")
    @classmethod
    def _one_flag_each(cls, flags: list[str]) -> list[str]:
        if not all(re.fullmatch(r"--[\w-]+(=.*)?", flag) for flag in flags):
            raise ValueError("give each flag as one item in its long form, such as --account=lab")
        for flag in flags:
            if remedy := _REFUSED_SBATCH_FLAGS.get(flag.partition("=")[0]):
                raise ValueError(f"drop {flag}: {remedy}")
        return flags

    @model_validator(mode="after")
    def _keys_fit_the_launcher(self) -> Self:
        slurm_keys = {"nodes", "gpus_per_node", "partition", "time", "sbatch_flags"}
        if self.launcher == "local" and (stray := sorted(slurm_keys & self.model_fields_set)):
            raise ValueError(f"only `launcher: slurm` takes {', '.join(stray)}")
        if self.launcher == "slurm" and self.devices:
            raise ValueError("Slurm chooses the devices. Give gpus_per_node instead")
        asks_for_gpus = any(flag.startswith(("--gres=gpu", "--gpus")) for flag in self.sbatch_flags)
        if asks_for_gpus and not self.gpus_per_node:
            raise ValueError("give gpus_per_node too, since the ranks and cores follow from it")
        return self


class Sensors(Settings):
    running: bool = True
    """Whether they are on when Dagster first sees them."""
    quiet_seconds: NonNegativeFloat = 10
    """How long the sources must stay unchanged before they are read."""
    interval_seconds: PositiveInt = 5
    """The time between two looks."""


class ProjectSettings(Settings):
    """All of the file but the sections of caches, which `ProjectFile` adds."""

    format: Literal[1] = 1
    recipes: dict[str, RecipeSettings] = Field(default={})
    probes: dict[Name, ProbeSettings] = Field(default={})
    checkpoints: dict[Name, SeriesSettings] = Field(default={})
    training_sets: dict[Name, SetEntry] = Field(default={})
    compute: Compute = Compute()
    sensors: Sensors = Sensors()

    @field_validator("recipes")
    @classmethod
    def _names_are_new(cls, recipes: dict[str, RecipeSettings]) -> dict[str, RecipeSettings]:
        if taken := sorted(recipes.keys() & RECIPES.keys()):
            raise ValueError(f"{taken[0]} is a built-in recipe. Give yours another name")
        return recipes

    @field_validator("embeddings", mode="before", check_fields=False)
    @classmethod
    def _with_own_recipes(cls, entries: object, info: ValidationInfo) -> object:
        def expanded(entry: object) -> object:
            if not isinstance(entry, dict) or not isinstance(name := entry.get("recipe"), str):
                return entry
            # Where `recipes` itself is wrong, its own error is enough.
            recipe = info.data["recipes"].get(name, name) if "recipes" in info.data else None
            return entry | {"recipe": recipe}

        if not isinstance(entries, dict):
            return entries
        return {name: expanded(entry) for name, entry in entries.items()}


def _with_caches(sections: type[ProjectSettings]) -> type[ProjectSettings]:
    fields: dict[str, Any] = {}
    # These classes have no source for pydantic to find docstrings in.
    made: dict[str, Any] = {"__cls_kwargs__": {"use_attribute_docstrings": False}}
    for pipeline in PIPELINES:
        entry: Any = create_model("Entry", __base__=(CacheEntry, pipeline.settings), **made)
        fields[pipeline.section] = (dict[Name, entry], {})
    return create_model("ProjectFile", __base__=sections, **made, **fields)


ProjectFile = _with_caches(ProjectSettings)

# Each section of pipelines, and the key that names an entry's output folder.
SECTIONS = {
    **{pipeline.section: "out" for pipeline in PIPELINES},
    "training_sets": "out",
    "probes": "output_root",
    "checkpoints": "out_dir",
}
