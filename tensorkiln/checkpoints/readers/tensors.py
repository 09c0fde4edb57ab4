"""Putting a tensor together from the pieces that the ranks saved."""

import io
import zipfile
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tensorkiln.checkpoints.readers.stored import Chunk, DerivedTensor, StoredTensor, Weight
from tensorkiln.core.errors import InputError

_READ_BYTES = 1 << 20


class _ChunkFile(io.RawIOBase):
    """A chunk's bytes as a file of their own, so that `torch.load` needs no copy of them."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk, self._position = chunk, 0
        self._file = chunk.file.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._chunk.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._chunk.length - self._position)]
        self._file.seek(self._chunk.offset + self._position)
        done = 0
        while count := self._file.readinto(wanted[done:]):  # one read gives at most 2 GB
            done += count
        self._position += done
        return done

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def read_tensor(weight: Weight, dtype: str | None = None) -> Tensor:
    """Casts piece by piece, so it holds the result and one rank's piece."""
    wanted: torch.dtype = getattr(torch, dtype or weight.dtype)
    if isinstance(weight, DerivedTensor):
        return weight.compute().to(wanted)
    whole = torch.empty(weight.chunked_shape, dtype=wanted)
    for chunk in weight.chunks:
        box = zip(chunk.corner, chunk.shape, strict=True)
        whole[tuple(slice(start, start + size) for start, size in box)] = _read(weight, chunk)
    return whole.view(weight.shape)


def rounded(weight: Weight, dtype: str) -> Tensor:
    """In float32, with the values that it has in a release of that dtype."""
    return read_tensor(weight, dtype).float()


def _read(stored: StoredTensor, chunk: Chunk) -> Tensor:
    with _ChunkFile(chunk) as file:
        if chunk.strides is not None:
            raw = torch.empty(chunk.length, dtype=torch.uint8)
            if file.readinto(raw.numpy()) != chunk.length:
                raise _damaged(stored, chunk)
            return raw.view(getattr(torch, stored.dtype)).as_strided(chunk.shape, chunk.strides)
        try:
            piece = torch.load(file, map_location="cpu", weights_only=True)  # type: ignore[arg-type]
        except (OSError, MemoryError):
            raise
        except Exception as error:  # damaged bytes can raise nearly anything
            raise _damaged(stored, chunk) from error
    expected = (chunk.shape, getattr(torch, stored.dtype))
    if not isinstance(piece, Tensor) or (piece.shape, piece.dtype) != expected:
        raise _damaged(stored, chunk)
    return piece.detach()


def require_intact(tensors: Iterable[StoredTensor]) -> None:
    """`torch.save` writes checksums, which `torch.load` does not look at."""
    checked = set()
    for stored in tensors:
        for chunk in stored.chunks:
            if chunk.strides is None:
                with _ChunkFile(chunk) as file:
                    intact = _is_intact(file, None)
            elif chunk.member and (chunk.file, chunk.member) not in checked:
                checked.add((chunk.file, chunk.member))
                intact = _is_intact(chunk.file, chunk.member)
            else:
                continue
            if not intact:
                raise _damaged(stored, chunk)


def _is_intact(file: Any, only: str | None) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            # A trainer can turn the checksums off, and then they are all zero.
            if any(member.CRC for member in archive.infolist()):
                for name in [only] if only else archive.namelist():
                    with archive.open(name) as member:
                        while member.read(_READ_BYTES):
                            pass
    except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError):
        return False
    return True


def _damaged(stored: StoredTensor, chunk: Chunk) -> InputError:
    return InputError(
        f"{chunk.file} is damaged: the piece of {stored.key} at byte {chunk.offset:,} is not what "
        "torch.save wrote. Copy the file again, or choose another checkpoint."
    )
