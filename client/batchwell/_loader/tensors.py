"""Converts arrays to torch tensors, and copies them to a device while the trainer works on an earlier batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchwell._wire.batch import Batch
from batchwell._wire.frame import BFLOAT16, Array
from batchwell.errors import ConfigError

Convert = Callable[[Batch, Callable[[Array], Any]], Batch]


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

    def stage(self, convert: Convert) -> Callable[[Batch], Batch]:
        device = self._device
        if device.type == "cuda":
            return _Overlapped(
                torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index), convert
            )
        if device.type != "cpu":  # other back ends are not known to be safe from a second thread
            return lambda batch: batch._replace(await_arrival=lambda: convert(batch, lambda a: to_tensor(a).to(device)))
        if not (self._pin_memory and torch.cuda.is_available()):
            return lambda batch: convert(batch, to_tensor)
        current = torch.cuda.current_device()

        def pinned(batch: Batch) -> Batch:
            with torch.cuda.device(current):  # or this thread would open a context on GPU 0
                return convert(batch, lambda array: to_tensor(array).pin_memory())

        return pinned


class _Overlapped:
    """Copies a batch through pinned memory on a separate CUDA stream, which the trainer's stream then waits for."""

    def __init__(self, device: Any, convert: Convert) -> None:
        self._device, self._convert, self._stream = device, convert, torch.cuda.Stream(device)

    def __call__(self, batch: Batch) -> Batch:
        moved = []

        def move(array: Array) -> Any:
            moved.append(to_tensor(array).pin_memory().to(self._device, non_blocking=True))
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
