"""Prompt embeddings, in the store's terms."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import pyarrow as pa

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Stamps, digest_json, stamps_of
from tensorkiln.core.hub import find_model, model_stamps
from tensorkiln.core.progress import log, progress
from tensorkiln.core.records import Json
from tensorkiln.core.wording import some
from tensorkiln.prompts.settings import prompt_files
from tensorkiln.store.pipeline import Encoder, Memory, Pipeline, Survey
from tensorkiln.store.rows import SOURCE_COLUMNS, TEXT, Layout, Row, text_key, values
from tensorkiln.tables.records import place
from tensorkiln.text import model_files
from tensorkiln.text.architectures import fastest_path
from tensorkiln.text.recipe import Recipe, requested, resolve
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.sglang.options import require_servable
from tensorkiln.text.tokens import Tokenizer

_TEXTS_AT_ONCE = 4096


def _stamps(settings: EmbedSettings) -> Stamps:
    return stamps_of(prompt_files(settings))


def _survey(settings: EmbedSettings, memory: Memory) -> Survey:
    from tensorkiln.prompts.table import read_prompts

    prompts = read_prompts(settings, memory.scratch, keep=memory.writable)
    source = find_model(settings.model, settings.revision, memory.job.get("model"))
    stamps = digest_json(model_stamps(source.name))
    wanted = requested(settings, source)
    files = model_files.find_model_files(source, wanted.subfolder)
    model = model_files.fingerprint(source, files, memory.digests)

    # Settling a recipe imports transformers, which an edit that needs no tokenising can spare.
    asked = digest_json([model, wanted.model_dump(), settings.store_dtype, source.commit])
    if memory.job.get("asked") == asked:
        recipe, width = Recipe(**memory.job["recipe"]), memory.job["width"]
        corrected = memory.job["corrected"]
    else:
        config = model_files.text_config(model_files.open_config(source, files))
        opened = model_files.open_tokenizer(source, files)
        recipe = resolve(wanted, settings, opened, config)
        width = recipe.width(config)
        corrected = model_files.is_corrected_by_name(opened, source, files)
    if settings.backend == "sglang":
        require_servable(settings, recipe, source.json(files.config))

    def tokenizer() -> Tokenizer:
        return Tokenizer(model_files.open_tokenizer(source, files), recipe)

    return Survey(
        identity={"recipe": recipe.identity(), **model}
        | ({"corrected_tokenizer": True} if corrected else {}),
        job={
            "model": asdict(source),
            "files": asdict(files),
            "fingerprint": model,
            "stamps": stamps,
            "recipe": recipe.identity(),
            "width": width,
            "corrected": corrected,
            "asked": asked,
        },
        layout=Layout(recipe.store_dtype, width, pooled=recipe.output == "pooled"),
        rows=_with_keys(prompts.rows),
        measure=lambda rows: _measure(tokenizer(), recipe, rows),
        # Neighbours in the alphabet share a prefix; rows of one length need no padding.
        order="source" if fastest_path(source.json(files.config), recipe) == "tree" else "length",
        skipped=[
            f"{place(row['file'], row['line'])}: {row['problem']}"
            for row in prompts.skipped.to_pylist()
        ],
        counts={"overridden": prompts.overridden},
    )


def _with_keys(prompts: pa.Table) -> pa.Table:
    keys = pa.array(map(text_key, values(prompts["text"])), TEXT, size=len(prompts))
    columns = [prompts["id"], keys, prompts["text"], prompts["file"].cast(TEXT)]
    empty = pa.Table.from_pylist([{"id": "", "key": text_key(""), "source": ""}], SOURCE_COLUMNS)
    return pa.concat_tables([empty, pa.table(columns, schema=SOURCE_COLUMNS)])


def _measure(tokenizer: Tokenizer, recipe: Recipe, rows: pa.Table) -> list[tuple[int, str | None]]:
    tokenizer.require_room_for_prompts()
    measures, truncated, controlling = [], [], []
    note = json.dumps({"truncated": True})
    with progress("Tokenising", len(rows), "prompts") as advance:
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            part = rows.slice(start, _TEXTS_AT_ONCE)
            ids, texts = part["id"].to_pylist(), part["source"].to_pylist()
            for id, text, tokens in zip(ids, texts, tokenizer(texts), strict=True):
                if not tokens.ids and recipe.output == "pooled":
                    raise InputError(
                        f"The prompt {id!r} has no tokens, and so no pooled output. "
                        "Give a --template that adds one."
                    )
                length = recipe.stored_length(len(tokens.ids))
                measures.append((length, note if tokens.truncated else None))
                if tokens.truncated:
                    truncated.append(id)
                if tokenizer.has_control_token(text):
                    controlling.append(id)
            advance(len(part))
    too_long = f"Prompts longer than {recipe.max_length:,} tokens"
    if truncated and recipe.truncate == "error":
        raise InputError(
            f"{too_long}: {some(truncated, 20)}. Shorten them, raise --max-length, or use "
            "--truncate tail or prompt."
        )
    if truncated:
        log.warning("%s are truncated: %s.", too_long, some(truncated, 20))
    if tokenizer.doubles_bos():
        log.warning(
            "Each prompt begins with two BOS tokens: the template's and the tokenizer's. If your "
            "pipeline tokenises with apply_chat_template, which gives one, use "
            "--special-tokens none."
        )
    if controlling:
        log.warning(
            "These prompts contain the tokenizer's control tokens, which the model will not read "
            "as text: %s.",
            some(controlling, 20),
        )
    return measures


def _load_encoder(job: Json, settings: EmbedSettings, trial: Sequence[Row]) -> Encoder:
    if settings.backend == "sglang":
        from tensorkiln.text.sglang.encoder import SglangEncoder

        return SglangEncoder(job, settings, trial)
    from tensorkiln.text.encoder import TextEncoder

    return TextEncoder(job, settings, trial)


PROMPTS = Pipeline("prompts", "prompts", _stamps, _survey, _load_encoder)
