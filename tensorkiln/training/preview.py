"""What the UI shows of a set's plan: some pictures with their captions."""

from tensorkiln.store.pipeline import Preview
from tensorkiln.store.write.plan import planned_rows
from tensorkiln.training.format import Sample
from tensorkiln.training.prepare import Preparation, SetPlan
from tensorkiln.vision.preview import spread, tile_of

_CHARACTERS = 200


def preview_samples(work: Preparation, plan: SetPlan) -> Preview:
    from tensorkiln.media.contact_sheet import LABEL_CHARACTERS, TILES, contact_sheet

    chosen = set(spread(len(plan.joined.rows), TILES))
    rows = [row for number, row in enumerate(plan.joined.rows) if number in chosen]
    samples = list(map(Sample.of, rows))
    wanted = {sample.captions[0] for sample in samples}
    planned = planned_rows(*plan.plans[work.parts[1].name])
    texts = {row.id: row.source[:_CHARACTERS] for row in planned if row.id in wanted}
    records: list[dict[str, object]] = [
        {"id": row.id, "caption": texts[one.captions[0]], "captions": len(one.captions)}
        | {"repeats": one.repeats}
        for row, one in zip(rows, samples, strict=True)
    ]
    tiles = [
        (texts[one.captions[0]][:LABEL_CHARACTERS], tile_of(row.source))
        for row, one in zip(rows, samples, strict=True)
    ]
    return Preview(records, contact_sheet(tiles))
