"""How far recording raises the peak resident memory, on ten prompts of 201 MB each (Linux)."""

import resource
import tempfile

import torch

from benchmarks.machine import describe
from tensorkiln import Recorder

PROMPTS, STEPS = 10, 16


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-6


if __name__ == "__main__":
    layer, states = torch.nn.Identity(), torch.ones(1, 4096, 1536, dtype=torch.bfloat16)
    before = peak_megabytes()
    with tempfile.TemporaryDirectory() as scratch:
        recorder = Recorder(scratch, {"layer": layer})
        for prompt_id in range(PROMPTS):
            with recorder.prompt(prompt_id):
                for step in range(STEPS):
                    recorder.at(step=step)
                    layer(states)
        assert len(recorder.done()) == PROMPTS
    print(describe())
    print(f"{PROMPTS} prompts of {STEPS * states.nbytes / 1e6:.0f} MB", end=" ")
    print(f"raised the peak by {peak_megabytes() - before:.0f} MB")
