"""The pipelines that write caches.

A row here gives a pipeline its section of the project file, its assets, jobs and sensor, its
torchrun worker, and `cache repair`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.core.errors import InputError
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.text.pipeline import PROMPTS
from tensorkiln.vision.latents.pipeline import LATENTS
from tensorkiln.vision.pipeline import MEDIA

if TYPE_CHECKING:
    from tensorkiln.store.upkeep.repair import Repair

PIPELINES = [PROMPTS, MEDIA, LATENTS]


def pipeline_named(name: str) -> Pipeline:
    """By the name that a plan records."""
    for pipeline in PIPELINES:
        if pipeline.name == name:
            return pipeline
    raise InputError(f"This tensorkiln has no pipeline for a cache of {name}. Upgrade it.")


def repair_cache(root: Path, *, device: str, compute_dtype: str, dry_run: bool) -> "Repair":
    from tensorkiln.store.format.folder import Folder
    from tensorkiln.store.upkeep.repair import repair
    from tensorkiln.store.write.recovery import required_version

    pipeline = pipeline_named(required_version(Folder(root, dry=True)).spec.pipeline)
    # The stored setup says the rest, and no source file is listed again.
    chosen: Any = {"out": root, "device": device, "compute_dtype": compute_dtype}
    return repair(pipeline, pipeline.settings.model_construct(model="", **chosen), dry_run=dry_run)
