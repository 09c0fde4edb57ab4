"""What the model's image processor is set to do, and the options that override it."""

from pydantic import PositiveFloat, TypeAdapter, ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing
from tensorkiln.vision.ming.architecture import Architecture
from tensorkiln.vision.ming.preprocessing import Preprocessing
from tensorkiln.vision.settings import MediaSettings

PREPROCESSOR_CONFIG = "preprocessor_config.json"

_PROCESSOR_CONFIG = "processor_config.json"
_VIDEO_CONFIG = "video_preprocessor_config.json"
_BICUBIC = 3
_SIZE_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_KNOWN = """
    do_normalize do_rescale do_resize image_mean image_std max_pixels merge_size min_pixels
    patch_size resample rescale_factor size temporal_patch_size
    auto_map data_format do_convert_rgb image_processor_type image_token processor_class video_token
"""
_FACTOR = TypeAdapter(dict[str, PositiveFloat])


def read_preprocessing(
    model: ModelSource, architecture: Architecture, settings: MediaSettings
) -> Preprocessing:
    if architecture.in_channels != 3:
        raise InputError(f"{model.name} does not take RGB: its in_channels is not 3.")
    file, config = _image_settings(model)
    patches = {
        "patch_size": architecture.patch_size,
        "temporal_patch_size": architecture.temporal_patch_size,
        "merge_size": architecture.spatial_merge_size,
    }
    problems = [
        f"{key} is {config[key]!r}, and only {value!r} works with this tower"
        for key, value in (patches | {"do_resize": True, "resample": _BICUBIC}).items()
        if config.get(key, value) not in (value, str(value))
    ]
    chosen = settings.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
    try:
        rules = Preprocessing(**_statistics(config) | _pixel_limits(config) | chosen | patches)
        values = rules.model_dump() | _rescaled_statistics(config, rules)
    except ValidationError as error:
        problems += invalid_fields(error)
    if problems:
        headline = (
            f"{model.name}/{file} cannot be followed. Correct it, or restore the model's own:"
        )
        raise InputError(listing(headline, problems))
    # A limit that the user gave wins over the default at the other end.
    for least, most in (("min_pixels", "max_pixels"), ("video_min_pixels", "video_max_pixels")):
        if values[most] and values[least] > values[most]:
            values[least] = values[most] = chosen.get(least, values[most])
    return Preprocessing(**values)


def unused_processor_settings(model: ModelSource) -> list[str]:
    file, config = _image_settings(model)
    known = _KNOWN.split()
    unused = [
        f"{key} in {file}"
        for key, value in config.items()
        if key not in known and value is not False and not key.startswith("_")
    ]
    if "size" in config and not _limits_under_size(config):
        unused.append(f"size in {file}")
    if file != PREPROCESSOR_CONFIG and PREPROCESSOR_CONFIG in model.files:
        unused.append(f"{PREPROCESSOR_CONFIG}, since {file} comes first")
    if _VIDEO_CONFIG in model.files:
        unused.append(f"{_VIDEO_CONFIG}: videos follow the options")
    if _processor(model).get("video_processor"):
        unused.append(f"video_processor in {_PROCESSOR_CONFIG}: videos follow the options")
    return unused


def _processor(model: ModelSource) -> Json:
    return model.json(_PROCESSOR_CONFIG) if _PROCESSOR_CONFIG in model.files else {}


def _image_settings(model: ModelSource) -> tuple[str, Json]:
    """The file in which transformers would find them, and those that are set."""
    file, config = _PROCESSOR_CONFIG, _processor(model).get("image_processor")
    if not isinstance(config, dict):
        file, config = PREPROCESSOR_CONFIG, model.json(PREPROCESSOR_CONFIG)
    return file, {key: value for key, value in config.items() if value is not None}


def _statistics(config: Json) -> Json:
    if not config.get("do_normalize", True):
        config = {"image_mean": 0, "image_std": 1}
    given = {key: config[key] for key in ("image_mean", "image_std") if key in config}
    return {key: value if isinstance(value, list) else [value] * 3 for key, value in given.items()}


def _rescaled_statistics(config: Json, rules: Preprocessing) -> Json:
    """Pixels are always divided by 255, so another factor goes into the mean and the deviation."""
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    scale = 255 * _FACTOR.validate_python({"rescale_factor": factor})["rescale_factor"]
    if abs(scale - 1) < 1e-5:  # 1/255, however many digits were written
        return {}
    return {
        "image_mean": [mean / scale for mean in rules.image_mean],
        "image_std": [std / scale for std in rules.image_std],
    }


def _pixel_limits(config: Json) -> Json:
    return _limits_under_size(config) | {key: config[key] for key in _SIZE_NAMES if key in config}


def _limits_under_size(config: Json) -> Json:
    size = config["size"] if isinstance(config.get("size"), dict) else {}
    limits = {name: size.get(name) or size.get(other) for name, other in _SIZE_NAMES.items()}
    return limits if all(limits.values()) else {}
