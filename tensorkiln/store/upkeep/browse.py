"""Looking through a version's rows, and comparing two versions."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain

from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.rows import Row
from tensorkiln.store.format.tables import newest
from tensorkiln.store.format.versions import Manifest


def matching_rows(catalogue: Catalogue, pattern: str | None, text: str | None) -> Iterator[Row]:
    """Only the ids that start as the pattern does are read. An id always matches itself."""
    for row in catalogue.rows(re.split(r"[*?[]", pattern or "")[0]):
        matches = pattern in (None, row.id) or fnmatchcase(row.id, pattern or "")
        if matches and (not text or text.casefold() in row.source.casefold()):
            yield row


def changed_ids(old: Catalogue, new: Catalogue) -> dict[str, list[str]]:
    """Sorted ids by what became of them. A row that only moved to another shard is unchanged."""
    found: dict[str, list[str]] = {"added": [], "changed": [], "removed": []}
    for id in _candidates(old, new):
        before, after = old.get(id), new.get(id)
        if before and after:
            if before.key != after.key or old.spec.identity != new.spec.identity:
                found["changed"].append(id)
        elif before or after:
            found["added" if after else "removed"].append(id)
    return found


def _candidates(old: Catalogue, new: Catalogue) -> Iterator[str]:
    """The ids outside the oldest layers, as far as both versions have the same ones."""
    alike = old.spec.identity == new.spec.identity
    if not (alike and isinstance(old, Manifest) and isinstance(new, Manifest)):
        return (id for (id,) in newest([zip(old.ids()), zip(new.ids())]))
    ours, theirs = old.table.layers[:], new.table.layers[:]
    while ours and theirs and [a.summary for a in ours[-1]] == [b.summary for b in theirs[-1]]:
        ours.pop(), theirs.pop()
    layers = (chain.from_iterable(one.records("") for one in layer) for layer in ours + theirs)
    return (record[0] for record in newest(layers))
