"""Converts arrays to torch tensors, and copies them to a device while the trainer works on an earlier batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchwell._wire.batch import Batch, Stage
from batchwell._wire.frame import BFLOAT16, Array
from batchwell.errors import ConfigError

Convert = Callable[[Batch, Callable[[Array], Any]], Batch]


def _pinned(array: Array) -> Any:
    """Return an array as a tensor in pinned memory. That takes no copy if the frame was read into such memory.

    The tensor is then a view of the one that owns the memory. Only so does torch know of a copy to the GPU that is
    still under way, and keep the memory from being used for another batch until that has ended.
    """
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    tensor = to_tensor(array)
    if not (isinstance(owner, torch.Tensor) and array.size):
        return tensor.pin_memory()
    return owner[array.ctypes.data - owner.data_ptr() :][: array.nbytes].view(tensor.dtype).view(array.shape)


def _pinned_allocator(device: Any) -> Callable[[int], Array]:
    """torch keeps the pinned memory of tensors that have been freed, so a few buffers serve all batches."""

    def allocate(size: int) -> Array:
        with torch.cuda.device(device):  # or this thread would open a context on GPU 0
            buffer: Array = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return buffer

    return allocate


def to_tensor(array: Array) -> Any:
    """Return a tensor that shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Tensors:
    """Chooses how a batch's arrays become tensors on `device`."""

    def __init__(self, device: Any, pin_memory: bool) -> None:
        try:
            self._device = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"device is {device!r}; it must be one such as 'cuda' or 'cuda:1' ({error}).") from None
        self._pin_memory = pin_memory
        # device_count, unlike most of torch.cuda, leaves a later fork possible.
        if self._device.type == "cuda" and (self._device.index or 0) >= (count := torch.cuda.device_count()):
            raise ConfigError(f"device is {device!r}, and PyTorch sees {count} GPUs here. Leave it out to use the CPU.")

    def stage(self, convert: Convert) -> Stage:
        device = self._device
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            return Stage(_Overlapped(device, convert), _pinned_allocator(device))
        if device.type != "cpu":  # other back ends are not known to be safe from a second thread
            return Stage(
                lambda batch: batch._replace(await_arrival=lambda: convert(batch, lambda a: to_tensor(a).to(device)))
            )
        if not (self._pin_memory and torch.cuda.is_available()):
            return Stage(lambda batch: convert(batch, to_tensor))
        current = torch.cuda.current_device()

        def pinned(batch: Batch) -> Batch:
            with torch.cuda.device(current):
                return convert(batch, _pinned)

        return Stage(pinned, _pinned_allocator(current))


class _Overlapped:
    """Copies a batch through pinned memory on a separate CUDA stream, which the trainer's stream then waits for."""

    def __init__(self, device: Any, convert: Convert) -> None:
        self._device, self._convert, self._stream = device, convert, torch.cuda.Stream(device)

    def __call__(self, batch: Batch) -> Batch:
        moved = []

        def move(array: Array) -> Any:
            moved.append(_pinned(array).to(self._device, non_blocking=True))
            return moved[-1]

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._convert(batch, move)
            arrived = self._stream.record_event()

        def await_arrival() -> None:
            theirs = torch.cuda.current_stream(self._device)
            theirs.wait_event(arrived)
            for tensor in moved:
                tensor.record_stream(theirs)  # or its memory could be given to the next batch while still in use

        return batch._replace(await_arrival=await_arrival)
