"""Every stored format carries a version, and one from the future is left alone."""

from pathlib import Path

from tensorkiln.core.errors import InputError


def require_known_format(what: Path | str, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise InputError(
            f"{what} has format version {found!r}, and this tensorkiln reads versions up to "
            f"{newest}. Upgrade tensorkiln if a newer one wrote it; otherwise that number is "
            "damaged, so correct it. Nothing was changed."
        )
