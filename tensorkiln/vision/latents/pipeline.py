"""VAE latents, in the store's terms. Planning reads headers, and imports no torch."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.hub import find_model
from tensorkiln.core.progress import log
from tensorkiln.media.buckets import STEPS, Buckets
from tensorkiln.sources.media.find import media_stamps
from tensorkiln.store.format.rows import Row, Setup, TensorType
from tensorkiln.store.pipeline import Encoder, Inputs, Pipeline
from tensorkiln.vision.latents.families import VaeFamily, find_config, read_family
from tensorkiln.vision.latents.info import summarise
from tensorkiln.vision.latents.settings import LatentSettings, area_of
from tensorkiln.vision.model_files import plan_model
from tensorkiln.vision.preview import preview_media


def _inspect(settings: LatentSettings, earlier: Setup, digests: Digests) -> Inputs:
    from tensorkiln.sources.media.sources import MediaSources
    from tensorkiln.vision.latents.framing import probe
    from tensorkiln.vision.measuring import measure_media

    model = find_model(settings.model, settings.revision, earlier.get("model"))
    config = find_config(model)
    family = read_family(model, config)
    # Further resolutions and mirroring are in the rows' keys, so adding one encodes only itself.
    recipe: Json = {
        "resolution": settings.resolution[0],
        "buckets": _bucket_options(settings, family),
        "store_dtype": settings.store_dtype,
    }
    setup = plan_model(model, [config], "diffusion_pytorch_model", digests)
    sources = MediaSources(settings, digests, settings.copies())
    changed = settings.model_dump(include={"frames", "fps"}, exclude_defaults=True)
    if family.time_stride:
        recipe |= {"frames": settings.frames, "fps": settings.fps}
        sources.warn_of_options({"video": [f"--{name}" for name in changed]})
    else:
        for name in changed:
            log.warning("--%s is not used: %s takes no videos.", name, family.vae_class)
    setup |= recipe | {"family": family.model_dump()}
    shape: list[int | str] = [family.channels, *["frames"] * family.time_axis, "height", "width"]
    skip = settings.on_error == "skip"
    return Inputs(
        identity=setup["fingerprint"] | recipe | {"normalisation": family.normalisation},
        setup=setup,
        tensors=[TensorType.stored_as(one, settings.store_dtype, shape) for one in ("mean", "std")],
        sources=sources,
        measure=partial(measure_media, partial(probe, setup), sources, digests, skip=skip),
        order="source",  # a picture's copies then share a shard, and so a decoding
        refuse_early=False,
    )


def _bucket_options(settings: LatentSettings, family: VaeFamily) -> Json:
    step = settings.bucket_step or math.lcm(STEPS[settings.bucket_rule], family.step)
    if step % family.stride:
        raise InputError(
            f"--bucket-step {step}: one latent of this VAE stands for {family.stride} pixels. "
            "Give a multiple of that."
        )
    if step % family.step:
        log.warning(
            "--bucket-step %d can give latents with an odd side, which a transformer that takes "
            "them in squares of 2 x 2 refuses. Multiples of %d are safe.",
            step,
            family.step,
        )
    for flag, side in (("--min-side", settings.min_side), ("--max-side", settings.max_side)):
        if side and side % step:
            raise InputError(f"{flag} {side} is not a multiple of the step, {step}. Give one.")
    options = settings.model_dump(include={"min_side", "max_side"})
    options |= {"rule": settings.bucket_rule, "step": step, "upscale": not settings.no_upscale}
    for resolution in settings.resolution:
        side = math.isqrt(area_of(resolution))
        if side < step or not Buckets(area=area_of(resolution), **options).sizes:
            raise InputError(
                f"--resolution {resolution} is below the bucket step of {step}. Raise it, or "
                "lower --bucket-step."
            )
        if not (settings.min_side or side) <= side <= (settings.max_side or side):
            raise InputError(
                f"--resolution {resolution} is not between --min-side and --max-side. Widen them."
            )
    return options


def _load_encoder(setup: Setup, settings: LatentSettings, trial: Sequence[Row]) -> Encoder:
    from importlib.metadata import version

    from tensorkiln.vision.batches import BatchEncoder
    from tensorkiln.vision.latents.model import LatentModel

    return BatchEncoder(LatentModel(setup, settings), diffusers=version("diffusers"))


def _show(cache: Path, setup: Setup, rows: Sequence[Row]) -> bytes:
    from tensorkiln.vision.latents.sheet import decoded_sheet

    return decoded_sheet(cache, setup, rows)


LATENTS = Pipeline(
    name="latents",
    noun="items",
    section="latents",
    subject="media",
    settings=LatentSettings,
    stamps=media_stamps,
    inspect=_inspect,
    load_encoder=_load_encoder,
    preview=preview_media,
    summarise=summarise,
    show_decoded=_show,
)
