"""Each conversation's length in tokens, and what rendering it shows to be odd."""

import json
from collections import defaultdict
from collections.abc import Iterator

from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log, progress
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import Examples
from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import BadInput, Measure
from tensorkiln.text import model_files
from tensorkiln.text.measure import Oddities
from tensorkiln.text.model_files import ModelFiles
from tensorkiln.text.recipes.recipe import Recipe


def measure_chats(
    source: ModelSource, files: ModelFiles, recipe: Recipe, rows: Sorter[Row]
) -> Iterator[Measure | BadInput]:
    from tensorkiln.text.chats.template import UnusableChat
    from tensorkiln.text.chats.tokens import ChatTokenizer

    tokenizer = ChatTokenizer(model_files.open_tokenizer(source, files), recipe)
    odd, unanswered, own_system = Oddities(source, files, recipe), Examples(), Examples()
    left_out: dict[str, Examples] = defaultdict(Examples)
    with progress("Tokenising", len(rows), "conversations") as advance:
        for row in rows:
            advance(1)
            try:
                chat = tokenizer(row.source)
            except UnusableChat as error:
                yield BadInput(f"in {row.origin}, {error}")
                continue
            info: dict[str, int] = {"assistant_tokens": int(chat.assistant_mask.sum())}
            if chat.truncated:
                info["truncated"] = True
            if not info["assistant_tokens"]:
                info["no_assistant"] = True
                unanswered.add(row.id)
            if chat.has_own_system and recipe.system is not None:
                own_system.add(row.id)
            for what in chat.left_out:
                left_out[what].add(row.id)
            odd.add(row.id, len(chat.ids), chat.truncated, chat.has_control_token)
            yield Measure(len(chat.ids), json.dumps(info))
    odd.report()
    if unanswered:
        log.warning("These conversations are left with no assistant token: %s.", unanswered)
    if own_system:
        log.warning("--system is not used where there is a system message: %s.", own_system)
    for what, ids in sorted(left_out.items()):
        log.warning("The chat template of %s does not use %s, in %s.", source.name, what, ids)
    if not tokenizer.template.turn_ends:
        log.warning(
            "The chat template of %s ends an answer with no token of its own, so assistant_mask "
            "has no end-of-turn token.",
            source.name,
        )
