"""The tower's block, computed in place.

transformers' block allocates a dozen large tensors a layer. Here the layers of one forward pass
share a few buffers. Without them the block is transformers' own.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import Qwen3VLVisionConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionBlock

from tensorkiln.compute.activations import tanh_gelu
from tensorkiln.compute.devices import has_flash_attention, to_device
from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.compute.products import numpy_product, takes_numpy


class Workspace:
    def __init__(self, config: Qwen3VLVisionConfig, lengths: Sequence[int], like: Tensor) -> None:
        """`lengths` counts the patches of each picture: attention stays within one."""
        patches = sum(lengths)
        self.qkv = like.new_empty(patches, 3 * config.hidden_size)
        self.attended = like.new_empty(patches, config.hidden_size)
        self.update = like.new_empty(patches, config.hidden_size)
        self.inner = like.new_empty(patches, config.intermediate_size)
        # Neighbours of one size, such as a clip's frames, share a call of the attention kernel.
        self.runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        # With flash attention, pictures of any sizes share one.
        self.bounds: Tensor | None = None
        self.longest = max(lengths)
        if len(self.runs) > 1 and has_flash_attention(like, config.hidden_size // config.num_heads):
            bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
            self.bounds = to_device(bounds, like.device)


class Block(Qwen3VLVisionBlock):
    def forward(self, hidden: Tensor, workspace: Workspace | None = None, **inputs: Any) -> Tensor:
        stop_if_abandoned()
        if workspace is None:
            plain: Tensor = super().forward(hidden, **inputs)
            return plain
        _project(self.attn.qkv, self.norm1(hidden), workspace.qkv)
        self._attend(workspace, *inputs["position_embeddings"])
        hidden += _project(self.attn.proj, workspace.attended, workspace.update)
        inner = _project(self.mlp.linear_fc1, self.norm2(hidden), workspace.inner)
        hidden += _project(self.mlp.linear_fc2, self._activate(inner), workspace.update)
        return hidden

    def _attend(self, workspace: Workspace, cos: Tensor, sin: Tensor) -> None:
        qkv = workspace.qkv.unflatten(1, (3, self.attn.num_heads, -1))
        first, second = qkv[:, :2].chunk(2, dim=-1)
        cos, sin = (table[:, None, None, : first.shape[-1]] for table in (cos, sin))
        turned = torch.mul(first, sin, out=workspace.update.view(first.shape))
        first.mul_(cos).addcmul_(second, sin, value=-1)
        torch.addcmul(turned, second, cos, out=second)

        if (bounds := workspace.bounds) is not None:
            query, key, value = qkv.unbind(1)
            longest = workspace.longest
            packed = cast(Tensor, varlen_attn(query, key, value, bounds, bounds, longest, longest))
            workspace.attended.view(packed.shape).copy_(packed)
            return
        start = 0
        for count, length in workspace.runs:
            rows = slice(start, start := start + count * length)
            query, key, value = qkv[rows].unflatten(0, (count, length)).permute(2, 0, 3, 1, 4)
            heads = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
            workspace.attended[rows].view(heads.shape).copy_(heads)

    def _activate(self, inner: Tensor) -> Tensor:
        if self.attn.config.hidden_act == "gelu_pytorch_tanh" and _is_cpu_float32(inner):
            return tanh_gelu(inner, out=inner)
        activated: Tensor = self.mlp.act_fn(inner)
        return activated


def _project(layer: nn.Linear, inputs: Tensor, out: Tensor) -> Tensor:
    if not takes_numpy(out):
        return torch.addmm(layer.bias, inputs, layer.weight.T, out=out)
    numpy_product(inputs, layer.weight, out)
    return out.add_(layer.bias)


def _is_cpu_float32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32
