from typing import Annotated

from tensorkiln.cli.shared.output import FLAGS, JsonFlag, show
from tensorkiln.core.progress import log
from tensorkiln.core.wording import readable_bytes
from tensorkiln.parity.settings import ParitySettings

_DEFAULTS = ParitySettings()


def parity(
    model: str | None = None,
    *,
    settings: Annotated[ParitySettings, FLAGS] = _DEFAULTS,
    json: JsonFlag = False,
) -> int:
    """Check that decoding with a KV cache equals the full forward pass.

    Parameters
    ----------
    model
        A model's folder or Hub name. With none, a tiny decoder is trained and checked.
    """
    from tensorkiln.parity.report import check_model

    report, checks = check_model(model, settings)
    warnings = [check for check in checks if not check.passed and not check.blocking]
    for check in warnings:
        log.warning("%s: %s", check.name, check.detail)
    size = report["cache_at_context_limit"]
    lines = [
        *(str(check) for check in checks if check not in warnings),
        *(f"{name} tokens: {' '.join(report[name]['tokens'])}" for name in ("greedy", "sampled")),
        f"cache at {size['positions']:,} positions: {len(size['layers'])} layers, "
        f"{size['scalars']:,} scalars, {readable_bytes(size['float32_bytes'])} in float32",
        "Cached decoding equals the full pass." if report["passed"] else "Parity was NOT shown.",
    ]
    show(report, "\n".join(lines), as_json=json)
    return 0 if report["passed"] else 1
