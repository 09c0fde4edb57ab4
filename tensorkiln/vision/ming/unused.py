"""Warnings that name what the user gave and the embeds do not depend on."""

from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.wording import listing
from tensorkiln.vision.ming.architecture import CONFIG, unknown_vision_settings
from tensorkiln.vision.ming.checkpoint import unused_weight_files
from tensorkiln.vision.ming.processor_config import unused_processor_settings


def warn_of_model_parts(model: ModelSource, *, processor: bool = True) -> None:
    unused = [f"vision_config.{key} in {CONFIG}" for key in unknown_vision_settings(model)]
    unused += unused_weight_files(model)
    unused += unused_processor_settings(model) if processor else []
    if unused:
        log.warning("%s", listing(f"These parts of {model.name} are not used:", unused))
