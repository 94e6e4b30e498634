"""Copies to and from a GPU that do not wait for the work that is queued on it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return a small array on the device. On a CPU it shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Download:
    """A tensor on its way to the host. Any thread can wait for it, while the one that made it queues further work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.Event(blocking=True) if tensor.is_cuda else None
        if self._done is not None:
            self._done.record()

    def wait(self) -> NDArray[Any]:
        """Return the values."""
        if self._done is not None:
            self._done.synchronize()
        return self._copy.numpy()
