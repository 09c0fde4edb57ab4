from json import dumps
from pathlib import Path
from typing import Literal

from tensorkiln.cli.shared.output import DryRunFlag, JsonFlag, show
from tensorkiln.core.files.paths import local_path, output_path
from tensorkiln.core.wording import counted


def export(
    set: Path,
    /,
    *,
    to: Literal["musubi"],
    out: Path,
    version: str | None = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write a training set as another trainer's cache. Only what has changed is written.

    Parameters
    ----------
    set
        The set's folder.
    to
        The trainer.
    out
        The folder that the trainer reads.
    version
        A version or a tag. Default: the current version.
    """
    from tensorkiln.training.musubi import export_musubi
    from tensorkiln.training.read.training_set import TrainingSet

    done = export_musubi(TrainingSet(set, version), local_path(output_path(out)), dry_run=dry_run)
    wrote, removed = ("Would write", "remove") if dry_run else ("Wrote", "removed")
    keys = {"cache_directory": str(output_path(out).absolute()), **done["dataset"]}
    lines = [
        f"{out}: {counted(done['samples'], 'samples')} for {done['architecture']}. "
        f"{wrote} {counted(done['written'], 'files')} and {removed} {done['removed']:,}.",
        f"In {to}'s dataset file, give:",
        *(f"  {key} = {dumps(value, ensure_ascii=False)}" for key, value in keys.items()),
    ]
    show(done, "\n".join(lines), as_json=json)
