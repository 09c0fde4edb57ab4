"""From the settings and the model's files to the setup that workers get. It loads no weights."""

from contextlib import suppress
from dataclasses import asdict, replace

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource, find_model, model_stamps
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some
from tensorkiln.store.format.rows import Setup
from tensorkiln.text import model_files
from tensorkiln.text.model_files import ModelFiles
from tensorkiln.text.model_folder.chat_templates import find_other_templates
from tensorkiln.text.model_folder.sentence_modules import (
    MODULES,
    name_unused_modules,
    read_sentence_modules,
)
from tensorkiln.text.recipes.choice import later_recipes, requested, require_fit
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.recipes.resolve import OpenModel, resolve
from tensorkiln.text.recipes.settings import RecipeSettings
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.setup import TextSetup
from tensorkiln.text.sglang.options import require_servable, require_usual_weights
from tensorkiln.weights.files import name_unused_files, require_plain_weights


def plan_setup(settings: EmbedSettings, earlier: Setup, digests: Digests) -> TextSetup:
    """`settings.conversations` is settled by now."""
    # The first release wrote no such key. Its choices hold while they give the same cache.
    if earlier and earlier.get("passed_over", True):
        with suppress(InputError):  # today's choices may fit, or else raise it again
            setup = _plan(settings, earlier, digests, as_at_first=True)
            if not setup["passed_over"]:
                return setup
            made_from = earlier["recipe"], earlier["fingerprint"]
            if (setup["recipe"], setup["fingerprint"]) == made_from:
                log.warning(
                    "Version 0.1.0 made %s without %s, and it is updated in the same way. For "
                    "today's result, build it in a new folder.",
                    settings.out,
                    " and without ".join(setup["passed_over"]),
                )
                return setup
    return _plan(settings, earlier, digests, as_at_first=False)


def _plan(
    settings: EmbedSettings, earlier: Setup, digests: Digests, *, as_at_first: bool
) -> TextSetup:
    earlier_recipe = earlier.get("recipe", {})
    passed_over: list[str] = []
    source = find_model(settings.model, settings.revision, earlier.get("model"))
    stamps = digest_json(model_stamps(source.name))
    if as_at_first and settings.recipe is None and (names := later_recipes(source)):
        passed_over.append(f"the recipe {' or '.join(names)}")
        wanted = requested(settings.model_copy(update={"recipe": RecipeSettings()}), source)
    else:
        wanted = requested(settings, source)
    files = model_files.find_model_files(source, wanted.subfolder)
    require_fit(settings, wanted, source, files, earlier_recipe.get("subfolder"))
    _inspect_folder(source, files, wanted)

    templates, sentences = find_other_templates(source, files.tokenizer_folder), None
    was_untemplated = as_at_first and earlier_recipe["template"] == "none"
    if was_untemplated and wanted.template is None and templates.processors:
        passed_over.append("the processor's chat template")
        templates = templates._replace(processors=None)
    if wanted.output != "pooled":
        name_unused_modules(source, files.encoder_folder)
    elif as_at_first and files.encoder_folder + MODULES in source.files:
        passed_over.append(f"the pooling in {MODULES}")
    elif sentences := read_sentence_modules(source, files.encoder_folder):
        files = replace(files, pooling_weights=sentences.weights)
    model = model_files.fingerprint(source, files, digests)
    without_extras = {key: value for key, value in model.items() if key != "tokenizer_extras"}
    if earlier.get("fingerprint") == without_extras:
        # The first release took no digest of these files, and its caches stay fresh.
        model = without_extras

    # Settling a recipe imports transformers, which an edit that needs no tokenising can spare.
    declared: list[object] = [templates, sentences and asdict(sentences)]
    if settings.conversations or settings.top_logprobs:
        declared += [settings.conversations, settings.top_logprobs]
    asked = digest_json([model, wanted.model_dump(), settings.store_dtype, source.commit, declared])
    if earlier.get("asked") == asked:
        recipe, width, corrected = Recipe(**earlier_recipe), earlier["width"], earlier["corrected"]
    else:
        config = model_files.text_config(model_files.open_config(source, files))
        tokenizer = model_files.open_tokenizer(source, files)
        length = earlier_recipe["max_length"] if earlier.get("fingerprint") == model else None
        recipe = resolve(
            wanted, settings, OpenModel(tokenizer, config, templates, sentences, length)
        )
        width = recipe.width(config)
        corrected = model_files.is_corrected_by_name(tokenizer, source, files)
    if settings.backend == "sglang":
        require_servable(settings, recipe, source.json(files.config))
        require_usual_weights(source.name, files)
    return {
        "model": asdict(source),
        "files": {name: value for name, value in asdict(files).items() if value != []},
        "fingerprint": model,
        "stamps": stamps,
        "recipe": recipe.identity(),
        "width": width,
        "corrected": corrected,
        "asked": asked,
        "passed_over": passed_over,
    }


def _inspect_folder(source: ModelSource, files: ModelFiles, wanted: RecipeSettings) -> None:
    """Refuse what would be misread, and name what would be passed over."""
    config = source.json(files.config)
    if source.commit is None:  # planning downloads no weights, so a hub model's wait for loading
        require_plain_weights([source.path(file) for file in files.weights], config)
        name_unused_files(source, files.encoder_folder, files.weights)
    own_code = [config, *(source.json(f) for f in files.tokenizer if f.endswith("_config.json"))]
    if any(one.get("auto_map") for one in own_code):
        log.warning(
            "%s comes with its own code (auto_map), which is not used: transformers' %s model runs "
            "in its place. Check that the two compute the same.",
            source.name,
            config.get("model_type"),
        )
    deciding = [f"{files.tokenizer_folder}tokenizer_config.json"]
    if wanted.template in (None, "chat"):
        deciding.append(f"{files.tokenizer_folder}chat_template.jinja")
    if wanted.output == "pooled":
        deciding.append(files.encoder_folder + MODULES)
    if unknown := list(filter(source.is_unknown, deciding)):
        log.warning(
            "Offline, it cannot be known whether %s has %s, which would change its tensors. It is "
            "used without. To be sure, run once with the network.",
            source.name,
            some(unknown),
        )
