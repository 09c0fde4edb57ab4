from typing import Annotated

from tensorkiln.cli.shared.embedding import RebuildFlag, update_cache
from tensorkiln.cli.shared.output import FLAGS, DryRunFlag, JsonFlag
from tensorkiln.vision.settings import MediaSettings


def embed_media(
    *,
    settings: Annotated[MediaSettings, FLAGS],
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Cache a vision encoder's embeddings for images and videos. Only what is new is encoded."""
    from tensorkiln.vision.pipeline import MEDIA

    update_cache(MEDIA, settings, rebuild=rebuild, dry_run=dry_run, as_json=json)
