"""Changes that need a decision, and rows that cannot be stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS, listing
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Spec
from tensorkiln.store.settings import CacheSettings

_FULL_LIST = ".kiln/unusable.txt"
_MIN_AUTO_REMOVED = 1000
_LONGEST_SHOWN = 300


class RebuildError(InputError):
    """The cache was made with another model or recipe."""

    def __init__(self, settings: CacheSettings, stored: Spec, wanted: Spec) -> None:
        self.differences, self.summary = differences(stored, wanted), _summary(stored, wanted)
        super().__init__(
            listing(f"{settings.out} was made with another model or recipe:", self.differences)
            + "\nUse --rebuild to encode everything again (the old version stays readable "
            "until then), or undo the change, or choose another folder."
        )


def differences(stored: Spec, wanted: Spec) -> list[str]:
    """How two identities differ, in words."""
    if stored.identity == wanted.identity:
        return []
    # No part of the identity, but it tells people more than the digests that are.
    models = (spec.setup.get("model") or {} for spec in (stored, wanted))
    old, new = ({"model": one.get("name"), "commit": one.get("commit")} for one in models)
    return [*_differences(old, new), *_differences(stored.identity, wanted.identity)]


def _summary(stored: Spec, wanted: Spec) -> str:
    """In whole sentences, with no digests."""
    models = (spec.setup.get("model") or {} for spec in (stored, wanted))
    old, new = (f"{one.get('name')} {(one.get('commit') or '')[:8]}".strip() for one in models)
    lines = list(_differences(stored.identity, wanted.identity))
    opaque = [line for line in lines if re.search(r": was [0-9a-f]{8},", line)]
    sentences = [f"The cache was made with the model {old}."]
    if old != new:
        sentences.append(f"The model is now {new}.")
    elif opaque:
        parts = ", ".join(line.partition(":")[0] for line in opaque)
        sentences.append(f"That model's files have changed since ({parts}).")
    plain = (line.replace(": was ", " was ", 1) for line in lines if line not in opaque)
    return " ".join([*sentences, *(f"Its {line}." for line in plain)])


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(stored.keys() | wanted.keys()):
        old, new = stored.get(name), wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield f"{name}: was {_shown(old)}, is now {_shown(new)}"


def _shown(value: object) -> str:
    if isinstance(value, str) and re.fullmatch("[0-9a-f]{32,}", value):
        return value[:8]
    if isinstance(value, str) and len(value) > _LONGEST_SHOWN:  # a whole chat template
        return f"{value[:40]!r}... ({digest_json(value)[:8]})"
    return "unset" if value is None else repr(value)


def removal_limit(limit: int | Literal["auto"] | None, published: int) -> int | None:
    return max(published // 4, _MIN_AUTO_REMOVED) if limit == "auto" else limit


def require_few_removed(
    folder: Folder, origins: Mapping[str, int], published: int, limit: int | None
) -> None:
    removed = sum(origins.values())
    if limit is None or removed <= limit:
        return
    most = sorted(origins.items(), key=lambda one: -one[1])
    raise InputError(
        listing(
            f"This would remove {removed:,} of the {published:,} ids in {folder.root}, "
            f"and --max-removed is {limit:,}. They came from:",
            [f"{file or 'an unknown file'}: {count:,} ids" for file, count in most],
        )
        + f"\nRestore those files, or set --max-removed to {removed} to go ahead."
    )


def require_few_skipped(
    folder: Folder, problems: list[str], max_skipped: int | None, *, save: bool = False
) -> None:
    if len(problems) <= (max_skipped or 0):
        return
    remedy = (
        "use --on-error skip to publish without them"
        if max_skipped is None
        else f"raise --max-skipped from {max_skipped:,}"
    )
    message = listing(f"{len(problems):,} of the inputs cannot be used:", problems)
    if save and len(problems) > MAX_LISTED_PROBLEMS:
        folder.put(_FULL_LIST, "\n".join([*problems, ""]).encode(errors="backslashreplace"))
        message += f"\nAll are listed in {folder.root / _FULL_LIST}."
    raise InputError(f"{message}\nFix or remove them, or {remedy}. Finished work is kept.")
