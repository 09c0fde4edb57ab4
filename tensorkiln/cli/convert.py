from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from tensorkiln.checkpoints.convert import convert as convert_checkpoint
from tensorkiln.checkpoints.convert import rehearse, warn
from tensorkiln.checkpoints.plan import plan
from tensorkiln.checkpoints.record import warnings_of
from tensorkiln.checkpoints.runs.choice import choose_checkpoint
from tensorkiln.checkpoints.settings import ConvertSettings
from tensorkiln.checkpoints.status import release_status
from tensorkiln.cli.shared.output import FLAGS, OUT, DryRunFlag, JsonFlag, show
from tensorkiln.core.files.paths import destination
from tensorkiln.core.wording import readable_bytes
from tensorkiln.storage.published import send

RecheckFlag = Annotated[
    bool, Parameter(help="Check a published folder's checksums, even if no file looks changed.")
]


class _ConvertFlags(ConvertSettings):
    out_dir: Annotated[Path, OUT]
    """The folder to publish."""


def convert(
    *,
    settings: Annotated[_ConvertFlags, FLAGS],
    recheck: RecheckFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Turn a training checkpoint into a checked Hugging Face folder."""
    checkpoint, out = choose_checkpoint(settings), settings.out_dir
    if dry_run:
        planned = plan(checkpoint, settings)
        found = release_status(checkpoint, settings, recheck=recheck, dry_run=True)
        lines = [f"{out} is {found.state}: {found.reason}."]
        if found.state == "fresh" and found.record:
            warn(warnings_of(found.record))
        else:
            rehearse(planned)
            lines.append(f"Would convert {checkpoint.folder}: {_contents(planned.summary())}.")
        result = {"out_dir": out, "state": found.state, "reason": found.reason}
        show(result | planned.summary(), "\n".join(lines), as_json=json)
        return

    done = convert_checkpoint(checkpoint, settings, recheck=recheck)
    sent = send(out)
    place = destination(out) or out
    headline = f"Published {place}" if done.converted else f"Nothing to do: {place} is fresh"
    lines = [
        *(str(check) for check in done.checks if done.converted and check.passed),
        f"{headline}, from {checkpoint.name}: {_contents(done.record)}.",
    ]
    show(
        {"out_dir": out, "converted": done.converted} | sent | done.record,
        "\n".join(lines),
        as_json=json,
    )


def _contents(summary: Mapping[str, Any]) -> str:
    weights = "EMA" if summary["weights"] == "ema" else "raw"
    shards = f" in {summary['shards']} shards" if summary["shards"] > 1 else ""
    return f"{weights} weights, {summary['dtype']}, {readable_bytes(summary['bytes'])}{shards}"
