from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensorkiln.cli.embed import EmbedFlags
from tensorkiln.cli.shared.output import FLAGS, Dir, DryRunFlag, JsonFlag, show
from tensorkiln.core.files.paths import output_path
from tensorkiln.core.wording import counted, listing


class _AdoptFlags(EmbedFlags):
    out: Annotated[Path, Parameter(parse=False)] = Path()


def adopt(
    dir: Dir,
    /,
    *,
    settings: Annotated[_AdoptFlags, FLAGS],
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    from tensorkiln.store.upkeep.adopt import adopt
    from tensorkiln.text.pipeline import PROMPTS

    done = adopt(PROMPTS, settings.model_copy(update={"out": output_path(dir)}), dry_run=dry_run)
    verb = "would adopt at most" if dry_run else "adopted"
    lines = [
        f"{dir}: {verb} {done.adopted:,} of {done.rows:,} ids, in {counted(done.shards, 'shards')}."
    ]
    if done.worst_error is not None:
        lines.append(f"Their samples are within {done.worst_error:.2%} of the model's tensors.")
    if done.failed:
        lines.append(listing("Failed:", [f"{id!r}: {why}" for id, why in done.failed.items()]))
    if done.queued and not dry_run:
        lines.append(
            f"{done.queued:,} are queued. Run `tensorkiln embed` with the same flags to encode "
            "them and publish; until then index.json stays as it was."
        )
    caveat = "This cannot prove that no prompt was edited in a way that kept its token count."
    result = asdict(done) | {"dry_run": dry_run, "caveat": caveat}
    show(result, "\n".join([*lines, caveat]), as_json=json)
