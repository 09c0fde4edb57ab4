import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tensorkiln import Recorder


@pytest.mark.gpu
@pytest.mark.parametrize("max_tokens", [None, 2])
def test_copies_from_a_gpu_never_wait_for_it_and_are_exact(tmp_path, max_tokens):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(inplace=True)).cuda()
    inputs, timesteps = torch.randn(8, 1, 2048, 2048).cuda(), torch.arange(8.0).cuda()
    recorder = Recorder(tmp_path, {"x": model[0]}, max_tokens=max_tokens)
    with torch.no_grad(), recorder.prompt(0):
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in range(8):
                recorder.at(step=step, timestep=timesteps[step])
                model(inputs[step])
            with pytest.raises(RuntimeError, match="synchroniz"):  # the control
                inputs[0].cpu()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    wanted = torch.cat([model[0](one) for one in inputs]).cpu()
    saved = load_file(tmp_path / "prompt_0000.safetensors")
    assert saved["features/x"][0].equal(wanted[:, [0, -1]] if max_tokens else wanted)
    assert saved["timesteps"].tolist() == [list(range(8))]
