"""One checkpoint to one published folder: plan, build, check, publish."""

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from tensorkiln import __version__
from tensorkiln.checkpoints import release
from tensorkiln.checkpoints.plan import Plan, plan
from tensorkiln.checkpoints.runs import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.status import stamp_files, standing
from tensorkiln.checkpoints.verdicts import forget, remember
from tensorkiln.core.atomic import remove, require_space, temporary_path, write_json
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import KilnError
from tensorkiln.core.locks import holding
from tensorkiln.core.progress import log


@dataclass(frozen=True)
class Conversion:
    record: release.Record
    """What `conversion.json` holds."""
    converted: bool
    """False where the folder was fresh already."""

    @property
    def checks(self) -> list[Check]:
        return [Check(**fields) for fields in self.record["checks"]]


def convert(
    checkpoint: Checkpoint, settings: ExportSettings, *, recheck: bool = False
) -> Conversion:
    out = settings.out_dir.resolve()
    found = standing(checkpoint, settings, recheck=recheck)
    if found.state == "fresh" and found.record:
        release.tidy(out)
        return Conversion(found.record, converted=False)
    planned = plan(checkpoint, settings)
    release.require_replaceable(out)

    with holding(release.lock(out)):
        release.recover(out)
        if release.read_conversion(out) != found.record:  # another writer came first
            found = standing(checkpoint, settings)
            if found.state == "fresh" and found.record:
                return Conversion(found.record, converted=False)
        if found.state == "stale":
            log.info("Replacing %s: %s.", settings.out_dir, found.reason)
        for note in planned.export.notes:
            log.warning("%s", note)
        require_space(out.parent, sum(planned.sizes.values()))

        built = temporary_path(release.workshop(out))
        try:
            built.mkdir()
            record = _build_and_check(planned, built)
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
    return Conversion(record, converted=True)


def _build_and_check(planned: Plan, folder: Path) -> release.Record:
    from tensorkiln.checkpoints.build import build

    files = build(planned, folder)

    from tensorkiln.checkpoints.gate import check

    checks, parity = check(planned, folder)
    record = {
        "format": release.FORMAT,
        "format_version": release.FORMAT_VERSION,
        "source": {
            "checkpoint": planned.checkpoint.folder.name,
            "fingerprint": planned.fingerprint,
        },
        **planned.summary(),
        "verify": planned.settings.verify,
        "notes": planned.export.notes,
        "files": files,
        "checks": [asdict(result) for result in checks],
        "parity": parity,
        "versions": {
            "tensorkiln": __version__,
            **{library: version(library) for library in ("torch", "transformers")},
        },
        "dropped_keys": planned.export.dropped,
    }
    write_json(folder / release.RECORD, record)
    return record
