from typing import Annotated

from pydantic import Field

from tensorkiln.cli.shared.embedding import RebuildFlag, update_cache
from tensorkiln.cli.shared.output import FLAGS, DryRunFlag, JsonFlag
from tensorkiln.text.recipes.named import RECIPES
from tensorkiln.text.settings import EmbedSettings


class EmbedFlags(EmbedSettings):
    # A recipe's fields are flags already, so here it is only ever a name.
    recipe: str | None = Field(
        None,
        description=f"One of {', '.join(RECIPES)}. Other flags override its fields. "
        "Default: that of the model's pipeline.",
    )


def embed(
    *,
    settings: Annotated[EmbedFlags, FLAGS],
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Cache a text model's hidden states for prompts or conversations. Only new ones are run."""
    from tensorkiln.text.pipeline import PROMPTS

    note = " with the empty one"
    update_cache(PROMPTS, settings, rebuild=rebuild, dry_run=dry_run, as_json=json, note=note)
