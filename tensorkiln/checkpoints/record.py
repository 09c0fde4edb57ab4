"""`conversion.json`: reading it with care, and the warnings that it holds."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tensorkiln import __version__
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.settings import Dtype, invalid_fields
from tensorkiln.core.wording import first_line

RECORD = "conversion.json"
FORMAT = "tensorkiln-conversion"
FORMAT_VERSION = 1

Record = dict[str, Any]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Source(_Strict):
    checkpoint: str
    fingerprint: str

    model_config = ConfigDict(extra="forbid")


class _File(_Strict):
    bytes: int
    xxh3_128: str


class _Check(_Strict):
    name: str
    passed: bool
    detail: str
    figure: float | None
    limit: float | None
    offenders: list[str]
    blocking: bool

    model_config = ConfigDict(extra="forbid")


class _Parity(_Strict):
    checks: list[_Check]


class _Record(_Strict):
    """The fields that are read back."""

    format: Literal["tensorkiln-conversion"]
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    source: _Source
    epoch: int | None
    weights: Literal["ema", "raw"]
    dtype: Dtype
    tensors: int
    bytes: int
    shards: int
    verify: Literal["full", "load"]
    notes: list[str]
    files: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], _File] = Field(min_length=1)
    checks: list[_Check] = Field(min_length=1)
    parity: _Parity | None


def read_conversion(out: Path) -> Record | None:
    """None where nothing is published. A folder that is not ours is refused."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    path = out / RECORD
    if not path.is_file():
        raise InputError(
            f"{out} exists and has no {RECORD} of ours, so it is left alone. "
            "Choose another --out-dir, or move it away."
        )
    content = path.read_bytes()
    try:
        record: Record = json.loads(content)
        if _may_be_newer(record):
            require_known_format(path, record["format_version"], FORMAT_VERSION)
        _Record.model_validate(record)
    except InputError:
        raise
    except ValidationError as error:
        fault = invalid_fields(error)[0]
    except (ValueError, RecursionError) as error:
        known = describe(content[:HEAD_BYTES])
        fault = f"it is {known.name}" if known else first_line(error)
    else:
        return record
    doubt = "" if FORMAT.encode() in content else ", or is another program's"
    raise InputError(
        f"{path} is damaged{doubt} ({fault}), so the folder is left alone. Restore the file, "
        "or move the folder away to convert again."
    )


def _may_be_newer(record: Any) -> bool:
    """No tensorkiln up to this one writes a later format, so in its files that is damage."""
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return False
    versions = record.get("versions")
    writer = _numbers(versions.get("tensorkiln") if isinstance(versions, dict) else None)
    unknown = not writer or writer > _numbers(__version__)
    return unknown and isinstance(record.get("format_version"), int)


def _numbers(version: object) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", str(version))]


def checks_of(record: Record) -> list[Check]:
    return [Check(**fields) for fields in record["checks"]]


def warnings_of(record: Record) -> list[str]:
    """The notes, and each check that did not pass, parity's own among them."""
    checks = [*record["checks"], *(record["parity"] or {}).get("checks", [])]
    return [*record["notes"], *(f"{c['name']}: {c['detail']}" for c in checks if not c["passed"])]
