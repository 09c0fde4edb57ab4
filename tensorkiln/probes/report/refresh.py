"""The report's files, and whether they describe the published dataset. Imports nothing heavy."""

from tensorkiln.core.files.records import Json, read_record, write_record
from tensorkiln.core.fingerprint import digest_file, digest_json
from tensorkiln.probes.read.manifest import PRIVATE, RECORDS, REPORT_FILES, REPORT_FOLDER
from tensorkiln.probes.write.plan import ProbePlan

_RECORD = f"{PRIVATE}/report.json"


def report_is_fresh(plan: ProbePlan) -> bool:
    return read_record(plan.settings.output_root / _RECORD) == _describe(plan)


def report(plan: ProbePlan) -> bool:
    """Bring the report up to date, and say whether that took any work. Needs the writer's lock."""
    root = plan.settings.output_root
    noted, found = read_record(root / _RECORD), _describe(plan)
    if noted == found:
        return False
    from tensorkiln.probes.report.measure import write_report

    write_report(root, reuse=RECORDS in noted and noted[RECORDS] == found[RECORDS])
    write_record(root / _RECORD, _describe(plan))
    return True


def _describe(plan: ProbePlan) -> Json:
    root = plan.settings.output_root
    entries = plan.manifest["inventory"] if plan.manifest else []
    paths = [root / REPORT_FOLDER / name for name in REPORT_FILES]
    files = {path.name: digest_file(path) if path.is_file() else None for path in paths}
    return files | {"items": digest_json([e.get("checksum") for e in entries])}
