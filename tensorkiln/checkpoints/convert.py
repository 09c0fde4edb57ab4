"""One checkpoint to one published folder: plan, build, check, publish."""

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from tensorkiln import __version__
from tensorkiln.checkpoints import release
from tensorkiln.checkpoints.plan import ReleasePlan, plan
from tensorkiln.checkpoints.record import (
    FORMAT,
    FORMAT_VERSION,
    RECORD,
    Record,
    checks_of,
    read_conversion,
    warnings_of,
)
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.status import release_status, stamp_files
from tensorkiln.checkpoints.verdicts import forget, recall, remember
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.atomic import remove, require_space, temporary_path, write_json
from tensorkiln.core.files.paths import require_writable
from tensorkiln.core.progress import log


@dataclass(frozen=True)
class Conversion:
    record: Record
    """What `conversion.json` holds."""
    converted: bool
    """False where the folder was fresh already."""

    @property
    def checks(self) -> list[Check]:
        return checks_of(self.record)


def convert(
    checkpoint: Checkpoint,
    settings: ExportSettings,
    *,
    recheck: bool = False,
    keep_refusal: bool = False,
) -> Conversion:
    """With `keep_refusal`, the gate's verdict is kept even where nothing else would be."""
    out = settings.out_dir.resolve()
    found = release_status(checkpoint, settings, recheck=recheck)
    if found.state == "fresh" and found.record:
        release.tidy(out)
        return _found_fresh(found.record)
    planned = plan(checkpoint, settings)
    release.require_replaceable(out)

    with release.writing(out, keep_verdicts=keep_refusal):
        if read_conversion(out) != found.record:  # another writer came first
            found = release_status(checkpoint, settings)
            if found.state == "fresh" and found.record:
                return _found_fresh(found.record)
        if found.state == "stale":
            log.info("Replacing %s: %s.", settings.out_dir, found.reason)

        built = temporary_path(release.work_folder(out))
        try:
            planned, notes = _prepare(planned, out)
            built.mkdir()
            record = _build_and_check(planned, built, notes)
            # Stamps are taken before the folder is public, where anyone could edit it.
            stamps = {str(out / Path(name).name): at for name, at in stamp_files(built).items()}
            planned.sources.require_unchanged()
            release.publish(built, out)
        except (KilnError, OSError) as error:
            planned.sources.require_unchanged()  # the likelier cause, if it is so
            if isinstance(error, CheckError):
                checks = [asdict(check) for check in error.checks]
                remember("refused", checkpoint, settings, planned.sources.stamps, checks)
            if isinstance(error, OSError) and error.filename is None:
                error.filename = str(out)
            raise
        finally:
            remove(built)
            release.recover(out)
        forget("refused", settings)
        remember("fresh", checkpoint, settings, stamps | planned.sources.stamps)
    warn([warning for warning in warnings_of(record) if warning not in notes])
    return Conversion(record, converted=True)


def rehearse(planned: ReleasePlan) -> None:
    """Refuse whatever `convert` would, as far as that is known without reading a tensor."""
    out = planned.settings.out_dir.resolve()
    release.require_replaceable(out)
    require_writable(out.parent)
    if checks := recall("refused", planned.checkpoint, planned.settings):
        raise refused_before(planned.checkpoint, [Check(**fields) for fields in checks])
    _prepare(planned, out)


def refused_before(checkpoint: Checkpoint, checks: list[Check]) -> CheckError:
    headline = f"The gate refused {checkpoint.folder}, and it has not changed since."
    return CheckError(headline, checks)


def warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


def _found_fresh(record: Record) -> Conversion:
    warn(warnings_of(record))
    return Conversion(record, converted=False)


def _prepare(planned: ReleasePlan, out: Path) -> tuple[ReleasePlan, list[str]]:
    """Returns the plan to build, and the notes, which it has told."""
    warn(planned.export.notes)
    require_space(out.parent, sum(planned.sizes.values()))

    from tensorkiln.checkpoints.gate.preflight import preflight

    planned, notes = preflight(planned)
    warn(notes)
    return planned, planned.export.notes + notes


def _build_and_check(planned: ReleasePlan, folder: Path, notes: list[str]) -> Record:
    from tensorkiln.checkpoints.build import build

    files = build(planned, folder)

    from tensorkiln.checkpoints.gate.checks import check

    checks, parity = check(planned, folder)
    record = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "source": {
            "checkpoint": planned.checkpoint.folder.name,
            "fingerprint": planned.fingerprint,
        },
        **planned.summary(),
        "verify": planned.settings.verify,
        "notes": notes,
        "files": files,
        "checks": [asdict(result) for result in checks],
        "parity": parity,
        "versions": {
            "tensorkiln": __version__,
            **{library: version(library) for library in ("torch", "transformers")},
        },
        "dropped_keys": planned.export.dropped,
    }
    write_json(folder / RECORD, record)
    return record
