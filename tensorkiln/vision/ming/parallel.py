"""Tensor parallelism over the ranks of one machine."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tensorkiln.core.errors import InputError, KilnError

_LOOPBACK = "127.0.0.1"
_WAIT_FOR_RANKS = timedelta(minutes=10)


def join_group(
    rank: int, size: int, port: int | None, device: torch.device
) -> distributed.ProcessGroup | None:
    """Make sure that the default process group is these ranks. Returns it if it is new."""
    if distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
        if found != (rank, size):
            raise InputError(
                f"This process is rank {found[0]} in a process group of size {found[1]}, but "
                f"tp_rank={rank} and tp_size={size}. Pass the group's own rank and size."
            )
        return None
    backend = "nccl" if device.type == "cuda" else "gloo"
    options: dict[str, Any] = {"rank": rank, "world_size": size}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options["device_id"] = device
    if port is not None:
        with _on_loopback():
            distributed.init_process_group(backend, store=_store(rank, size, port), **options)
    elif "MASTER_PORT" in os.environ:
        distributed.init_process_group(backend, **options)
    else:
        raise InputError(
            f"tp_size={size} needs the ranks to meet. Pass them all the same free nccl_port, "
            "start them with torchrun, or start a process group first."
        )
    return distributed.group.WORLD


def split_blocks(blocks: nn.ModuleList, size: int, device: torch.device) -> None:
    """Leave this rank its share of each block's heads and of its MLP."""
    assert distributed.group.WORLD is not None
    mesh = DeviceMesh.from_group(distributed.group.WORLD, device.type)
    block: Any
    for block in blocks:
        # Rows run (q k v, head). Reordered to (rank, q k v, head), a rank's share is whole heads.
        for fused in block.attn.qkv.parameters():
            fused.data = fused.unflatten(0, (3, size, -1)).transpose(0, 1).flatten(0, 2)
        block.attn.num_heads //= size
        plan = {
            "attn.qkv": ColwiseParallel(),
            "attn.proj": RowwiseParallel(),
            "mlp.linear_fc1": ColwiseParallel(),
            "mlp.linear_fc2": RowwiseParallel(),
        }
        # Every rank has read the weights, so none need be sent.
        parallelize_module(block, mesh, plan, src_data_rank=None)
    blocks.requires_grad_(False)


def _store(rank: int, size: int, port: int) -> Any:
    listener = None
    if rank == 0:
        # Left to itself, the store listens on every interface.
        try:
            listener = socket.create_server((_LOOPBACK, port)).detach()
        except OSError as error:
            raise KilnError(f"nccl_port={port}: {error.strerror}. Choose another port.") from None
    return distributed.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK, port, size, rank == 0, _WAIT_FOR_RANKS, master_listen_fd=listener
    )


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keep the back end's own sockets off the network, unless the user chose an interface."""
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    unset = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, interface))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
