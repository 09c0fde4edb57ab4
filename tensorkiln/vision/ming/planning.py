"""From the settings and a Ming checkpoint to the setup that workers get. It imports no torch."""

from collections.abc import Sequence
from dataclasses import asdict

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.names import Kind
from tensorkiln.core.hub import PIPELINE_INDEX, ModelSource
from tensorkiln.store.format.rows import Row, TensorType
from tensorkiln.store.pipeline import Measure
from tensorkiln.vision.measuring import PlannedModel
from tensorkiln.vision.ming import checkpoint
from tensorkiln.vision.ming.architecture import CONFIG, read_architecture
from tensorkiln.vision.ming.processor_config import read_preprocessing
from tensorkiln.vision.ming.unused import warn_of_model_parts
from tensorkiln.vision.settings import MediaSettings


def is_ming(model: ModelSource) -> bool:
    if CONFIG not in model.files and PIPELINE_INDEX in model.files:
        raise InputError(f"{model.name} is a diffusers pipeline. For its VAE, use embed-latents.")
    config = model.json(CONFIG)
    unnamed = "vision_config" in config and "model_type" not in config
    return unnamed or "llm_config" in config or "bailing" in str(config.get("model_type"))


def plan_ming(model: ModelSource, settings: MediaSettings) -> PlannedModel:
    if settings.layer or settings.output != "hidden":
        raise InputError(
            f"{model.name} gives only its projected tokens. Leave out --layer and --output."
        )
    architecture = read_architecture(model)
    preprocessing = read_preprocessing(model, architecture, settings)
    identity = {
        "preprocessing": preprocessing.model_dump(mode="json"),
        "architecture": architecture.model_dump(),
        "weights": checkpoint.digest_weights(checkpoint.find_tensors(model, architecture)),
        "store_dtype": settings.store_dtype,
    }
    warn_of_model_parts(model)

    def probe(file: Readable, kind: Kind, _: Sequence[Row]) -> list[Measure]:
        from tensorkiln.vision.ming.media import Media

        media = Media.probe(file, kind, preprocessing)
        info = media.model_dump_json(exclude_none=True)
        return [Measure(preprocessing.tokens(media.grid_thw), info)]

    shape: list[int | str] = ["length", architecture.llm_hidden_size]
    tensors = [TensorType.stored_as("embeds", settings.store_dtype, shape)]
    return PlannedModel(identity, identity | {"model": asdict(model)}, tensors, probe)
