"""Embedded colour profiles, applied as a viewer on an sRGB screen applies them."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODE_OF_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_SPACE_OF_MODE = {"1": "GRAY", "L": "GRAY", "LA": "GRAY", "I": "GRAY", "CMYK": "CMYK"}


class ProfileError(Exception):
    """The profile cannot be applied. Viewers then show the picture without it."""


@lru_cache(maxsize=16)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """For pictures of this mode. None where the profile is one of sRGB's many spellings."""
    space = _SPACE_OF_MODE.get(mode.partition(";")[0], "RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (stated := source.profile.xcolor_space.strip()) != space:
            raise ProfileError(f"it is for {stated}, and the picture is {space}")
        # Without lcms's cache of the last pixel, threads can share the transform.
        transform = ImageCms.buildTransform(
            source,
            ImageCms.createProfile("sRGB"),
            _MODE_OF_SPACE[space],
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise ProfileError("it is damaged") from error
    return None if space == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    shown = np.asarray(transform.apply(Image.fromarray(colours)), np.int16)
    return bool(np.abs(shown - colours).max() <= 1)
