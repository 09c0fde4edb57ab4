"""The pipelines that write embedding caches, by the name that a plan records."""

from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings


def embedder(name: str) -> tuple[Pipeline, type[CacheSettings]]:
    """The pipeline and its settings class. Only that one is imported."""
    if name == "media":
        from tensorkiln.vision.pipeline import MEDIA
        from tensorkiln.vision.settings import MediaSettings

        return MEDIA, MediaSettings
    from tensorkiln.text.pipeline import PROMPTS
    from tensorkiln.text.settings import EmbedSettings

    return PROMPTS, EmbedSettings
