"""Prompt embeddings, in the store's terms."""

from collections.abc import Sequence
from functools import partial

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Digests, Stamps, digest_json, stamps_of
from tensorkiln.core.hub import ModelSource
from tensorkiln.sources.prompts.settings import prompt_files
from tensorkiln.store.format.rows import Row, Setup, TensorType
from tensorkiln.store.pipeline import Encoder, Inputs, Pipeline
from tensorkiln.text.chats.measure import measure_chats
from tensorkiln.text.measure import measure
from tensorkiln.text.model_files import ModelFiles
from tensorkiln.text.planning import plan_setup
from tensorkiln.text.preview import preview_prompts
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.setup import TextSetup

_CLIPS_PROJECTION_DIM = 512  # where its config gives none


def _stamps(settings: EmbedSettings) -> Stamps:
    stamps = stamps_of(prompt_files(settings))
    return stamps | {"": digest_json(settings.dataset)} if settings.dataset else stamps


def _inspect(settings: EmbedSettings, earlier: Setup, digests: Digests) -> Inputs:
    from tensorkiln.sources.prompts.sources import PromptSources

    held = earlier["recipe"].get("conversations", False) if "recipe" in earlier else None
    if held is not None and settings.conversations not in (None, held):
        # Its kept rows would be read as the other kind.
        kind = "conversations" if held else "prompts"
        raise InputError(f"{settings.out} is a cache of {kind}. Choose another folder.")
    prompts = PromptSources(settings, held)
    settled = settings.model_copy(update={"conversations": prompts.conversations})
    setup = plan_setup(settled, earlier, digests)
    source, files = ModelSource(**setup["model"]), ModelFiles(**setup["files"])
    recipe, width = Recipe(**setup["recipe"]), setup["width"]
    shape: list[int | str] = [width] if recipe.output == "pooled" else ["length", width]
    tensors = [TensorType.stored_as("states", recipe.store_dtype, shape)]
    if recipe.text_embeds:
        projected = source.json(files.config).get("projection_dim", _CLIPS_PROJECTION_DIM)
        tensors.append(TensorType.stored_as("text_embeds", recipe.store_dtype, [projected]))
    if recipe.conversations:
        tensors.append(TensorType("token_ids", "int64", ["length"]))
        tensors.append(TensorType("assistant_mask", "bool", ["length"]))
    if recipe.top_logprobs:
        tensors.append(TensorType("top_logprobs", "float32", ["length", recipe.top_logprobs]))
        tensors.append(TensorType("top_token_ids", "int64", ["length", recipe.top_logprobs]))
    return Inputs(
        identity={"recipe": setup["recipe"], **setup["fingerprint"]}
        | ({"corrected_tokenizer": True} if setup["corrected"] else {}),
        setup=setup,
        tensors=tensors,
        sources=prompts,
        measure=partial(measure_chats if recipe.conversations else measure, source, files, recipe),
        order="source",  # neighbours in the alphabet share a prefix
    )


def _load_encoder(setup: TextSetup, settings: EmbedSettings, trial: Sequence[Row]) -> Encoder:
    if settings.backend == "sglang":
        from tensorkiln.text.sglang.encoder import SglangEncoder

        return SglangEncoder(setup, settings, trial)
    if setup["recipe"].get("conversations"):
        from tensorkiln.text.chats.encoder import ChatEncoder

        return ChatEncoder(setup, settings, trial)
    from tensorkiln.text.encoder import TextEncoder

    return TextEncoder(setup, settings, trial)


PROMPTS = Pipeline(
    name="prompts",
    noun="prompts",
    section="embeddings",
    subject="prompt",
    settings=EmbedSettings,
    stamps=_stamps,
    inspect=_inspect,
    load_encoder=_load_encoder,
    preview=preview_prompts,
)
