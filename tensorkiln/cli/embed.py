from typing import Annotated

from tensorkiln.cli.caches import RebuildFlag, update_cache
from tensorkiln.cli.output import FLAGS, DryRunFlag, JsonFlag
from tensorkiln.text.settings import EmbedSettings


def embed(
    *,
    settings: Annotated[EmbedSettings, FLAGS],
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Cache a text encoder's hidden states for prompts. Only what is missing is encoded."""
    from tensorkiln.text.pipeline import PROMPTS

    update_cache(PROMPTS, settings, rebuild=rebuild, dry_run=dry_run, as_json=json)
