"""The pipelines that write embedding caches.

A row here gives a pipeline its section of the project file, its assets, jobs and sensor, its
torchrun worker, and `cache repair`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from tensorkiln.core.errors import InputError
from tensorkiln.store.pipeline import Pipeline, Preview
from tensorkiln.store.settings import CacheSettings
from tensorkiln.text.pipeline import PROMPTS
from tensorkiln.text.preview import preview_prompts
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.vision.pipeline import MEDIA
from tensorkiln.vision.preview import preview_media
from tensorkiln.vision.settings import MediaSettings


@dataclass(frozen=True)
class Embedder:
    pipeline: Pipeline
    settings: type[CacheSettings]
    section: str
    """Of the project file."""
    subject: str
    """Its first assets are `<subject>_files` and `<subject>_table`."""
    preview: Callable[[pa.Table], Preview]


EMBEDDERS = [
    Embedder(PROMPTS, EmbedSettings, "embeddings", "prompt", preview_prompts),
    Embedder(MEDIA, MediaSettings, "media", "media", preview_media),
]


def embedder_named(name: str) -> Embedder:
    """By the name that a plan records."""
    for embedder in EMBEDDERS:
        if embedder.pipeline.name == name:
            return embedder
    raise InputError(f"This tensorkiln has no pipeline for a cache of {name}. Upgrade it.")
