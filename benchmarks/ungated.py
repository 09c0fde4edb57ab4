"""All that `convert` does but the checks: with the fingerprint, checksums and fsync.

python -m benchmarks.ungated ckpt_path RUN out_dir OUT [SETTING VALUE ...]
"""

import sys

from tensorkiln.checkpoints.build import build
from tensorkiln.checkpoints.plan import plan
from tensorkiln.checkpoints.release import publish
from tensorkiln.checkpoints.runs.choice import choose_checkpoint
from tensorkiln.checkpoints.settings import ConvertSettings


def convert_ungated(checkpoint, settings):
    planned = plan(checkpoint, settings)
    built = settings.out_dir.with_name("built")
    built.mkdir()
    build(planned, built)
    assert planned.fingerprint
    publish(built, settings.out_dir)


if __name__ == "__main__":
    asked = ConvertSettings(**dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True)))
    convert_ungated(choose_checkpoint(asked), asked)
