"""Arrays to a device and back, without waiting for the kernels that are queued on it.

`torch.as_tensor(array, device=gpu)`, `.cpu()` and `.item()` all wait until the GPU has run dry, and it then idles
while the host launches what comes next.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """On a CPU the tensor shares an array's memory."""
    on_host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu":
        return on_host
    return _pinned_like(on_host).copy_(on_host).to(device, non_blocking=True)


class Download:
    """A copy to the host, which is queued now. Ask for the result once later work has been queued behind it."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_host, self._arrived = tensor.detach(), None
        if tensor.device.type != "cpu":
            self._on_host = _pinned_like(tensor).copy_(self._on_host, non_blocking=True)
            self._arrived = _event_after_queued_work(tensor.device)

    def result(self) -> NDArray[np.float32]:
        if self._arrived:
            self._arrived.synchronize()
        return self._on_host.numpy()


def _pinned_like(tensor: Tensor) -> Tensor:
    """Torch keeps such buffers, and hands one out again only when the copies that use it are over."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def _event_after_queued_work(device: torch.device) -> torch.cuda.Event:
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event
