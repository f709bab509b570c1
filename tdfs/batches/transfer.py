"""Getting a batch out of a DataLoader worker in one buffer.

Left alone, torch sends each tensor through shared memory of its own. That is slow for small
tensors, and a ragged batch of them runs the trainer out of descriptors.
"""

import io
import pickle
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from tdfs.batches.collate import Ragged, SampleList, WorkerDict
from tdfs.batches.internals import is_opaque_stack, opaque_stack, shared_bytes
from tdfs.decoding.tensors import from_bytes

_LARGEST_MESSAGE = 1 << 20  # above this, shared memory is faster than the pipe
_ALIGNMENT = 64
_LARGE_BLOCK = 31 << 20  # glibc ignores those of 32 MiB and over


@cache
def prepare_worker() -> None:
    """For DataLoader workers alone: elsewhere, sharing a TensorDict means sharing its memory."""
    for kind in (TensorDict, LazyStackedTensorDict, SampleList, Ragged, WorkerDict):
        ForkingPickler.register(kind, _pack)
    # glibc hands free memory back to the kernel past twice the largest block it has freed. Left
    # low, that has a worker fault in the pages of every image anew: a tenth of its time.
    np.empty(_LARGE_BLOCK, np.uint8)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            dense = value.resolve_conj().resolve_neg().contiguous()
            # `contiguous` leaves any stride on a dimension of one element.
            raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
            dtype = str(value.dtype).removeprefix("torch.")
            return _tensor, (pickle.PickleBuffer(raw.data), dtype, tuple(value.shape))
        if is_opaque_stack(value):
            return opaque_stack, (value.tolist(),)
        return NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    return (
        tensor.is_cpu and tensor.layout is torch.strided and not is_special and tensor.numel() > 0
    )


def _tensor(raw: memoryview, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return from_bytes(np.frombuffer(raw, np.uint8), dtype, shape)


def _pack(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Packer(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    pieces = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = [len(piece) for piece in pieces]
    starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
    parcel = _allocate(starts.pop())
    view = _view(parcel)
    for piece, start in zip(pieces, starts, strict=True):
        view[start : start + len(piece)] = piece
    return _unpack, (parcel, starts, sizes)


def _unpack(parcel: torch.Tensor | bytearray, starts: list[int], sizes: list[int]) -> Any:
    view = _view(parcel)
    stream, *buffers = (view[start : start + n] for start, n in zip(starts, sizes, strict=True))
    return pickle.loads(stream, buffers=buffers)


def _allocate(size: int) -> torch.Tensor | bytearray:
    if size > _LARGEST_MESSAGE:
        try:
            return shared_bytes(size)
        except RuntimeError:
            pass  # /dev/shm is small in containers
    return bytearray(size)


def _view(parcel: torch.Tensor | bytearray) -> memoryview:
    return memoryview(parcel) if isinstance(parcel, bytearray) else parcel.numpy().data
