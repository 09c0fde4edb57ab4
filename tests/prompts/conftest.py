import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tensorkiln.sources.prompts.settings import PromptSettings
from tensorkiln.sources.prompts.sources import PromptSources
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.write.listing import Listing, ListingUpdate
from tests.store.bucket import in_a_bucket


@pytest.fixture(autouse=True)
def _in_tmp_path(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with in_a_bucket() if "cli" not in request.fixturenames else nullcontext():
        yield


def write(name, content):
    """`content` is the file's text, or a mapping of id to prompt to write as JSONL."""
    if isinstance(content, dict):
        rows = ({"id": key, "prompt": value} for key, value in content.items())
        content = "".join(json.dumps(row) + "\n" for row in rows)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(*prompts, earlier=None, **options):
    """The rows by id, without the empty prompt. `earlier` is a result to go on from."""
    sources, rows = PromptSources(PromptSettings(prompts=prompts, **options)), {}
    listing = Listing(sources.rules)
    if earlier and earlier.listing.rules == sources.rules:
        listing, rows = earlier.listing, dict(earlier.rows)
    with patch.object(sources, "read", wraps=sources.read) as reading:
        update = ListingUpdate(Folder(Path(".listing")), sources, listing)
    update.touch(earlier.retry if earlier else ())
    looked_at = []

    def listed(row):
        rows[row.id] = row
        looked_at.append(row.id)

    listing = update.finish(listed, lambda id, _: rows.pop(id, None), forget=True)
    report = sources.conclude(listing.rows)
    rows.pop("", None)
    assert listing.rows == len(rows) + (not sources.conversations)
    return SimpleNamespace(
        rows=dict(sorted(rows.items())),
        listing=listing,
        parsed_files=sum(bool(call.args[0]) for call in reading.call_args_list),
        looked_at=looked_at,
        **vars(report),
        **report.counts,
    )


def pairs(table):
    return [(id, row.source) for id, row in table.rows.items()]
