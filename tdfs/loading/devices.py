"""`device=`: moving each batch to where it is used."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import is_tensor_collection

from tdfs.batches.collate import mapping_like
from tdfs.batches.internals import keep_text_whole


def checked_device(name: Any) -> torch.device:
    """Raises now if there is no such device, without starting CUDA, which would hinder a fork."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device={name!r}: {error}") from None
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(f"device={name!r} is not among the {found} CUDA devices that torch finds")
    return device


class Destination:
    """The device of one iteration's batches, if they are to be moved.

    On CUDA they are copied on a stream of their own, beside the work that is queued for earlier
    batches. The stream that is current when a batch is handed out waits for its copy.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._device, self._stream = device, None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._device = self._stream.device  # plain "cuda" is another device in another thread

    def selected(self) -> AbstractContextManager[Any]:
        """Pinning starts CUDA on the current device, which in a new thread is the first."""
        return nullcontext() if self._stream is None else torch.cuda.device(self._device)

    def pin(self, batch: Any) -> Any:
        with self.selected():
            return _pinned(batch)

    def move(self, batch: Any) -> Any:
        moved = self._moved(batch)
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return keep_text_whole(moved)

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._copy(value)
        if is_tensor_collection(value):
            return value.apply(self._copy, device=self._device, filter_empty=False)
        if callable(getattr(value, "to", None)):
            return value.to(self._device)
        return _with_parts(value, self._moved)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        if self._stream is None or not is_plain:
            return tensor.to(self._device)
        with torch.cuda.stream(self._stream):
            copied = tensor.to(self._device, non_blocking=True)
        # Otherwise the next copy could reuse this memory while the trainer's work still reads it.
        copied.record_stream(torch.cuda.current_stream(self._device))
        return copied


def _pinned(value: Any) -> Any:
    return value.pin_memory() if hasattr(value, "pin_memory") else _with_parts(value, _pinned)


def _with_parts(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A container of the same kind, with each part converted. Anything else stays as it is."""
    if isinstance(value, Mapping):
        return mapping_like(value, {key: convert(part) for key, part in value.items()})
    if isinstance(value, list | tuple):
        parts = list(map(convert, value))
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, convert(getattr(value, field.name)))
    return value
