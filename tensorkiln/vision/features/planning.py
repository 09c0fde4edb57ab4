"""From the settings and an image encoder's files to its setup and shapes. It loads no weights."""

import json
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.names import Kind
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log
from tensorkiln.media.errors import UnreadableError
from tensorkiln.store.format.rows import Row, Setup, TensorType
from tensorkiln.store.pipeline import Measure
from tensorkiln.vision.measuring import PlannedModel
from tensorkiln.vision.model_files import plan_model
from tensorkiln.vision.settings import MediaSettings

if TYPE_CHECKING:
    from tensorkiln.vision.features.shapes import Shapes

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def plan_features(
    model: ModelSource, settings: MediaSettings, earlier: Setup, digests: Digests
) -> PlannedModel:
    if not (processors := [file for file in _PROCESSOR_FILES if file in model.files]):
        raise InputError(
            f"{model.name} has no {_PROCESSOR_FILES[0]}, so nothing says how it takes pictures. "
            "Give an image encoder, and save its processor beside it."
        )
    for flag in (flag for flags in settings.options_by_kind().values() for flag in flags):
        log.warning("%s is not used: the model's own processor prepares the pictures.", flag)
    if model.json("config.json").get("auto_map"):
        log.warning("%s comes with its own code (auto_map), which is not used.", model.name)
    setup = plan_model(model, ["config.json", *processors], "model", digests)
    recipe = settings.model_dump(include={"layer", "output", "store_dtype"})
    identity = setup["fingerprint"] | recipe
    setup |= recipe | {"asked": digest_json(identity)}

    @cache
    def shapes() -> "Shapes":
        from tensorkiln.vision.features.shapes import Shapes

        return Shapes(setup)

    # Finding the shape imports transformers, which a run that only copies can spare.
    known = earlier.get("asked") == setup["asked"]
    setup["shape"], setup["tokens"] = (
        (earlier["shape"], earlier["tokens"]) if known else shapes().in_general()
    )

    def probe(file: Readable, kind: Kind, _: Sequence[Row]) -> list[Measure]:
        from tensorkiln.media.formats.identify import kind_of
        from tensorkiln.media.images import probe_image

        if kind_of(file, "image") == "video":
            raise UnreadableError("it is a video, and this encoder takes only images")
        height, width, unused = probe_image(file)
        info = {"kind": "image", "source_size": [width, height], "unused": unused}
        tokens, sizes = setup["tokens"], {}
        if tokens is None:
            shape, tokens = shapes().for_picture(width, height)
            pairs = zip(setup["shape"], shape, strict=True)
            sizes = {name: size for name, size in pairs if str(name).startswith("axis")}
        return [Measure(tokens, json.dumps({k: v for k, v in info.items() if v}), sizes or None)]

    tensors = [TensorType.stored_as("embeds", settings.store_dtype, setup["shape"])]
    return PlannedModel(identity, setup, tensors, probe)
