from typing import Annotated

from tensorkiln.cli.shared.embedding import RebuildFlag, update_cache
from tensorkiln.cli.shared.output import FLAGS, DryRunFlag, JsonFlag
from tensorkiln.vision.latents.settings import LatentSettings


def embed_latents(
    *,
    settings: Annotated[LatentSettings, FLAGS],
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Cache a VAE's latents for images and videos, in buckets. Only what is new is encoded."""
    from tensorkiln.vision.latents.pipeline import LATENTS

    update_cache(LATENTS, settings, rebuild=rebuild, dry_run=dry_run, as_json=json)
