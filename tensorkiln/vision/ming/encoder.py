"""`MingImageEncoder`: patches -> tower -> merger -> projector -> L2 normalisation."""

import os
from collections.abc import Mapping
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel, vision_utils
from transformers.activations import ACT2FN
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionRotaryEmbedding

from tensorkiln.compute.devices import choose_dtype, to_device
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import require_unchanged, stamp_before_reading
from tensorkiln.core.hub import ModelSource, find_model
from tensorkiln.core.wording import first_line
from tensorkiln.vision.ming.architecture import Architecture, read_architecture
from tensorkiln.vision.ming.block import Block, Workspace
from tensorkiln.vision.ming.checkpoint import TowerTensor, find_tensors
from tensorkiln.vision.ming.unused import warn_of_model_parts

_DTYPE_NAMES = {
    name: full
    for full, short in (("float32", "fp32"), ("bfloat16", "bf16"), ("float16", "fp16"))
    for name in (full, short, f"torch.{full}")
}


class MingImageEncoder(nn.Module):
    """The frozen vision encoder of a Ming-Omni checkpoint, given as a folder or a hub name.

    With `tp_size` above 1, every rank makes one and calls it with the same inputs. The ranks use
    the process group that exists; otherwise they meet at `nccl_port` on this machine.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | ModelSource,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype | None = "auto",
        tp_rank: int = 0,
        tp_size: int = 1,
        nccl_port: int | None = None,
    ) -> None:
        super().__init__()
        place = _device(device, tp_rank if tp_size > 1 else None)
        model = model_path if isinstance(model_path, ModelSource) else find_model(str(model_path))
        self.architecture = read_architecture(model)
        precision = _dtype(dtype, place, self.architecture.hidden_size, tp_size)
        _require_splittable(self.architecture, tp_rank, tp_size)
        tensors = find_tensors(model, self.architecture)
        if not isinstance(model_path, ModelSource):  # a plan has said it already
            warn_of_model_parts(model, processor=False)

        with torch.device("meta"):
            self.vision = _tower(self.architecture)
            self.linear_proj = _projector(self.architecture)
        self.load_state_dict(_read_weights(tensors, place, precision), assign=True)
        make_rotary_embedding(self.vision, place)
        self.requires_grad_(False).eval()

        self._split, self._own_group = tp_size > 1, None
        if self._split:
            from tensorkiln.vision.ming import parallel

            self._own_group = parallel.join_group(tp_rank, tp_size, nccl_port, place)
            parallel.split_blocks(self.vision.blocks, tp_size, place)

    @property
    def device(self) -> torch.device:
        return self.vision.pos_embed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.vision.pos_embed.weight.dtype

    def forward(
        self,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """For each pair given: `<kind>_embeds`, `<kind>_grid_thw` and `<kind>_token_counts`."""
        pairs = {
            "image": ("pixel_values", pixel_values, image_grid_thw),
            "video": ("pixel_values_videos", pixel_values_videos, video_grid_thw),
        }
        result = {}
        for kind, (name, patches, grid) in pairs.items():
            if patches is None and grid is None:
                continue
            if patches is None or grid is None:
                raise InputError(f"{name} and {kind}_grid_thw go together. Pass both or neither.")
            grid = torch.as_tensor(grid, device="cpu")
            self._require_agreement(name, patches, f"{kind}_grid_thw", grid)
            counts = grid.prod(dim=1) // self.architecture.spatial_merge_size**2
            result[f"{kind}_grid_thw"] = self._placed(grid)
            result[f"{kind}_token_counts"] = self._placed(counts)
            result[f"{kind}_embeds"] = self._embed(patches, grid.long())
        return result

    def close(self) -> None:
        """End the process group, if this encoder started it."""
        group, self._own_group = self._own_group, None
        if group is not None and group is torch.distributed.group.WORLD:
            torch.distributed.destroy_process_group()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.no_grad()
    def _embed(self, patches: Tensor, grid: Tensor) -> Tensor:
        if not len(grid):
            width = self.architecture.llm_hidden_size
            return torch.empty(0, width, device=self.device, dtype=self.dtype)
        patches = self._placed(patches).to(self.dtype)
        lengths = [height * width for steps, height, width in grid.tolist() for _ in range(steps)]
        # Tensor parallelism and autocast need transformers' own blocks.
        plain = self._split or torch.is_autocast_enabled(self.device.type)
        merged = self.vision(
            patches,
            grid,
            **self._positions(grid),
            # On the CPU, or each layer would wait for the GPU to hand these back.
            cu_seqlens=torch.tensor([0, *lengths], device="cpu").cumsum(0),
            workspace=None if plain else Workspace(self.vision.config, lengths, patches),
        ).pooler_output
        return functional.normalize(self.linear_proj(merged).float(), dim=-1).to(self.dtype)

    def _positions(self, grid: Tensor) -> dict[str, Tensor]:
        """Made on the CPU, since transformers' code for them reads the grid's values."""
        tower = self.vision
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        ids = vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size)
        made = {"interp_indices": indices, "interp_weights": weights, "position_ids": ids}
        return {name: self._placed(tensor) for name, tensor in made.items()}

    def _placed(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            tensor = to_device(tensor.contiguous(), self.device)
        return tensor.to(self.device)

    def _require_agreement(self, name: str, patches: Tensor, grid_name: str, grid: Tensor) -> None:
        merge, values = self.architecture.spatial_merge_size, self.architecture.patch_values
        if grid.ndim != 2 or grid.shape[1] != 3 or grid.is_floating_point():
            raise InputError(
                f"{grid_name} must be integers of shape [items, 3], not {grid.dtype} "
                f"{list(grid.shape)}."
            )
        if (grid < 1).any() or (grid[:, 1:] % merge).any():
            raise InputError(
                f"In {grid_name}, t must be positive, and h and w positive multiples of {merge}."
            )
        expected = [int(grid.prod(dim=1).sum()), values]
        if list(patches.shape) != expected:
            raise InputError(
                f"{grid_name} calls for {name} of shape {expected}, not {list(patches.shape)}."
            )
        if not patches.is_floating_point():
            raise InputError(f"{name} must be normalised floats, not {patches.dtype}.")


class _PatchEmbedding(nn.Module):
    """The convolution covers one patch, so it is a matrix product, which cuDNN's TF32 spares."""

    def __init__(self, proj: nn.Conv3d) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, patches: Tensor) -> Tensor:
        return functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


def make_rotary_embedding(tower: Qwen3VLVisionModel, device: torch.device) -> None:
    """Its frequencies are in no checkpoint, and its name varies between releases."""
    for name, part in tower.named_children():
        if isinstance(part, Qwen3VLVisionRotaryEmbedding):
            setattr(tower, name, type(part)(tower.config).to(device))


def _read_weights(
    tensors: Mapping[str, TowerTensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    stamps = {file: stamp_before_reading(file) for file in {one.file for one in tensors.values()}}
    weights = {}
    for path in stamps:
        try:
            # Read, and not mapped: a mapped file that is overwritten kills the process.
            with safe_open(path, "pt", backend="pread") as file:
                for name, stored in tensors.items():
                    if stored.file == path:
                        weights[name] = file.get_tensor(stored.key).to(device, dtype, copy=True)
        except (SafetensorError, OSError) as error:
            raise KilnError(
                f"{path} changed or failed while it was being read ({first_line(error)}). "
                "Run again once it is complete."
            ) from error
    for path, stamp in stamps.items():
        require_unchanged(path, stamp)
    return weights


def _tower(architecture: Architecture) -> Qwen3VLVisionModel:
    if architecture.hidden_act not in ACT2FN:
        raise InputError(f"config.json has the unknown hidden_act {architecture.hidden_act!r}.")
    settings = architecture.model_dump(exclude={"llm_hidden_size", "mlp_depth"})
    settings |= {"deepstack_visual_indexes": [], "attn_implementation": "sdpa"}
    config = Qwen3VLVisionConfig(**settings)
    tower = Qwen3VLVisionModel(config)
    tower.register_module("patch_embed", _PatchEmbedding(tower.patch_embed.proj))
    tower.blocks = nn.ModuleList(Block(config) for _ in range(architecture.depth))
    return tower


def _projector(architecture: Architecture) -> nn.Sequential:
    width = architecture.llm_hidden_size
    layers: list[nn.Module] = [nn.Linear(architecture.out_hidden_size, width)]
    for _ in range(1, architecture.mlp_depth):
        layers += [nn.GELU(), nn.Linear(width, width)]
    return nn.Sequential(*layers)


def _device(name: str | torch.device, tp_rank: int | None) -> torch.device:
    """Unlike `choose_device`, this leaves the process's current GPU as it is."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from None
    if device.type != "cuda":
        return torch.device(device.type)
    gpus = torch.cuda.device_count()
    if (device.index or 0) >= gpus:
        raise InputError(f"device={name!r}, and torch sees {gpus} GPUs. Use another device.")
    if device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device() if tp_rank is None else tp_rank % gpus)


def _dtype(
    dtype: str | torch.dtype | None, device: torch.device, width: int, tp_size: int
) -> torch.dtype:
    if dtype not in (None, "auto") and str(dtype) not in _DTYPE_NAMES:
        raise InputError(f"Unknown dtype {dtype!r}. Use auto, float32, bfloat16 or float16.")
    # Ranks that each measured their CPU might not agree.
    default = "float32" if tp_size > 1 and device.type == "cpu" else "auto"
    return choose_dtype(_DTYPE_NAMES.get(str(dtype), default), device, width)


def _require_splittable(architecture: Architecture, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise InputError(f"tp_rank={rank} and tp_size={size}: a rank is from 0 to tp_size - 1.")
    if architecture.num_heads % size or architecture.intermediate_size % size:
        raise InputError(
            f"tp_size={size} must divide the {architecture.num_heads} heads and the MLP's width "
            f"of {architecture.intermediate_size}."
        )
