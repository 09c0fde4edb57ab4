from typing import Annotated

from tensorkiln.cli.output import FLAGS, JsonFlag, show
from tensorkiln.core.wording import readable_bytes
from tensorkiln.parity.settings import ParitySettings

_DEFAULTS = ParitySettings()


def parity(
    model: str | None = None,
    *,
    settings: Annotated[ParitySettings, FLAGS] = _DEFAULTS,
    json: JsonFlag = False,
) -> int:
    """Prove that decoding with a KV cache equals the full forward pass.

    Parameters
    ----------
    model
        A model's folder or Hub name. With none, a tiny decoder is trained and checked.
    """
    from tensorkiln.parity.report import check_model

    report, checks = check_model(model, settings)
    size = report["cache_at_context_limit"]
    lines = [
        *map(str, checks),
        *(f"{name} tokens: {' '.join(report[name]['tokens'])}" for name in ("greedy", "sampled")),
        f"cache at {size['positions']:,} positions: {len(size['layers'])} layers, "
        f"{size['scalars']:,} scalars, {readable_bytes(size['float32_bytes'])} in float32",
        "Cached decoding equals the full pass." if report["passed"] else "Parity is NOT proven.",
    ]
    show(report, "\n".join(lines), as_json=json)
    return 0 if report["passed"] else 1
