"""What a parity check can be asked for."""

from pydantic import Field

from tensorkiln.core.settings import Dtype, Settings


class ParitySettings(Settings):
    prompt: str | None = None
    """The text that generation starts from. For the tiny decoder, tokens such as "<bos> A"."""
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    """The temperature of the sampled generation; 0 is greedy."""
    top_k: int = Field(3, ge=1)
    """Sample among this many likeliest tokens."""
    seed: int = Field(41, ge=0, lt=2**63)
    """Seeds the sampling and the checked sequences."""
    context: int | None = Field(None, ge=2)
    """The positions to check and to generate in. By default 16, after any prompt."""
    dtype: Dtype = "float32"
    """The dtype that MODEL computes in."""
