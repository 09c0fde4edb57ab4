"""Why a media file is refused, and the limits on its size."""

MAX_SOURCE_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 200


class UnreadableError(Exception):
    """One media file is at fault. The message gives the reason; the caller names the file."""


class DamagedError(UnreadableError):
    def __init__(self, sign: str) -> None:
        super().__init__(f"damaged or cut short: {sign}")


def require_within_limits(height: int, width: int) -> None:
    if min(height, width) < 1:
        raise UnreadableError("its header gives no picture size")
    if height * width > MAX_SOURCE_PIXELS:
        raise UnreadableError(
            f"{width:,} x {height:,} is past the limit of {MAX_SOURCE_PIXELS:,} pixels"
        )
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise UnreadableError(
            f"{width:,} x {height:,} is past the aspect ratio limit of {MAX_ASPECT_RATIO}"
        )
