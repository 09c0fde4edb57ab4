"""A vision encoder's output for media files, in the store's terms."""

from collections.abc import Sequence
from functools import partial

from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.hub import find_model
from tensorkiln.sources.media.find import media_stamps
from tensorkiln.store.format.rows import Row, Setup
from tensorkiln.store.pipeline import Encoder, Inputs, Pipeline
from tensorkiln.vision.preview import preview_media
from tensorkiln.vision.settings import MediaSettings


def _inspect(settings: MediaSettings, earlier: Setup, digests: Digests) -> Inputs:
    from tensorkiln.sources.media.sources import MediaSources
    from tensorkiln.vision.features.planning import plan_features
    from tensorkiln.vision.measuring import measure_media
    from tensorkiln.vision.ming.planning import is_ming, plan_ming

    model = find_model(settings.model, settings.revision, earlier.get("model"))
    ming = is_ming(model)
    planned = (
        plan_ming(model, settings) if ming else plan_features(model, settings, earlier, digests)
    )
    sources = MediaSources(settings, digests)
    if ming:
        sources.warn_of_options(settings.options_by_kind())
    skip = settings.on_error == "skip"
    return Inputs(
        identity=planned.identity,
        setup=planned.setup,
        tensors=planned.tensors,
        sources=sources,
        measure=partial(measure_media, planned.probe, sources, digests, skip=skip),
        order="source" if sources.found.archives else "length",
        # Some damage shows only in decoding, and one list of all bad files is worth the wait.
        refuse_early=False,
    )


def _load_encoder(setup: Setup, settings: MediaSettings, trial: Sequence[Row]) -> Encoder:
    if "architecture" in setup:
        from tensorkiln.vision.ming.file_encoder import FileEncoder

        return FileEncoder(setup, settings)
    from tensorkiln.vision.batches import BatchEncoder
    from tensorkiln.vision.features.model import FeatureModel

    return BatchEncoder(FeatureModel(setup, settings))


MEDIA = Pipeline(
    name="media",
    noun="items",
    section="media",
    subject="media",
    settings=MediaSettings,
    stamps=media_stamps,
    inspect=_inspect,
    load_encoder=_load_encoder,
    preview=preview_media,
)
