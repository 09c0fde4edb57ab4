"""What new pictures will become, from their headers. It imports no torch."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, cast

from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.names import Kind
from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.progress import in_threads, log
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import listing
from tensorkiln.media.errors import UnreadableError
from tensorkiln.sources.media.location import file_of, holding_content, shown
from tensorkiln.sources.media.sources import MediaSources
from tensorkiln.store.format.rows import Identity, Row, Setup, TensorType
from tensorkiln.store.pipeline import BadInput, Measure

Probe = Callable[[Readable, Kind, Sequence[Row]], list[Measure]]
"""A file, what it is listed as, and its rows -> a measure for each."""
Numbered = tuple[tuple[str, str], int, Row]

_WILL_FAIL = "These files cannot be used. A run encodes the others, but does not publish:"


class PlannedModel(NamedTuple):
    identity: Identity
    setup: Setup
    tensors: list[TensorType]
    probe: Probe


def measure_media(
    probe: Probe, sources: MediaSources, digests: Digests, new: Sorter[Row], *, skip: bool
) -> Iterator[Measure | BadInput]:
    """Files are read in the order of their sources, which is the cheap one in an archive."""
    by_source: Sorter[Numbered] = Sorter(itemgetter(0))
    for number, row in enumerate(new):
        by_source.add((file_of(row), number, row), len(row.source))

    def one_file(group: list[Numbered]) -> tuple[list[Numbered], Sequence[Measure | BadInput]]:
        (source, _), _, first = group[0]
        if not (reason := sources.why_no_content(first)):
            try:
                with holding_content(source, first.key, digests) as file:
                    kind = cast(Kind, first.key.partition(":")[0])
                    return group, probe(file, kind, [row for _, _, row in group])
            except UnreadableError as error:
                reason = f"{error} ({shown(source)})"
        return group, [BadInput(reason)] * len(group)

    groups = (list(group) for _, group in groupby(by_source, itemgetter(0)))
    count = sum(1 for _ in groupby(by_source, itemgetter(0)))
    measures: Sorter[tuple[int, Measure | BadInput]] = Sorter(itemgetter(0))
    problems, unused = sources.problems(), []
    for group, found in in_threads(one_file, groups, "Reading headers", count):
        for (_, number, _), measure in zip(group, found, strict=True):
            measures.add((number, measure))
        if isinstance(found[0], BadInput):
            problems.append(found[0].reason)
        elif part := json.loads(found[0].info or "{}").get("unused"):
            unused.append(f"{part} ({shown(group[0][2].source)})")
    if unused:
        log.warning("%s", listing("These parts of the media files are not used:", unused))
    if problems and not skip:
        log.warning("%s", listing(_WILL_FAIL, problems))
    return (measure for _, measure in measures)
