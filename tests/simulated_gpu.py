"""The meta device as a GPU that refuses whatever would wait for a real one's stream.

Meta tensors have no values, so all that reads one fails by itself: `.item()`, `.cpu()`, `nonzero`, and the like.
"""

import contextlib
import sys
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longhist.model import transfer
from longhist.model.fast.apply import apply_compiled_layers

aten = torch.ops.aten
DEVICE = torch.device("meta")


class WaitError(RuntimeError):
    pass


class SimulatedGpu(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.launches, self._pinned = 0, {}
        self.queued_at_waits = []
        """For each wait for a download, how many operations had been launched behind it."""
        self.files_run = set()
        monkeypatch.setattr(transfer, "_pinned_like", self._pinned_like)
        monkeypatch.setattr(transfer, "_event_after_queued_work", lambda _: _Event(self))

    @contextlib.contextmanager
    def watching(self):
        """Only the calling thread."""
        sys.setprofile(lambda frame, *_: self.files_run.add(frame.f_code.co_filename))
        try:
            with self, _NoTensorsFromValues():
                yield
        finally:
            sys.setprofile(None)

    def modules_run(self):
        return {Path(file).stem for file in self.files_run if "/model/" in file}

    def _pinned_like(self, tensor):
        buffer = torch.zeros(tensor.shape, dtype=tensor.dtype)
        self._pinned[id(buffer)] = buffer
        return buffer

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [each for each in tree_leaves([arguments, keywords]) if isinstance(each, torch.Tensor)]
        on_host = [each for each in tensors if not each.is_meta and each.ndim]
        is_download = function is aten.copy_.default and arguments[1].is_meta and not arguments[0].is_meta
        is_upload = (
            function.overloadpacket in (aten.to, aten._to_copy)
            and not tensors[0].is_meta
            and (DEVICE in [*arguments[1:], keywords.get("device")])
        )
        if is_download or is_upload:
            non_blocking = keywords.get("non_blocking") or any(each is True for each in arguments)
            if not (non_blocking and id(arguments[0]) in self._pinned):
                raise WaitError(f"{function} copies with no pinned buffer, or blocks.")
        elif on_host and any(each.is_meta for each in tensors):
            raise WaitError(f"{function} is given a tensor of the host, which it would copy.")
        if "index" in function.name() and any(each.dtype == torch.bool for each in tensors[1:]):
            raise WaitError(f"{function} has to count a mask.")
        self.launches += any(each.is_meta for each in tensors)
        return arguments[0] if is_download else function(*arguments, **keywords)


class _NoTensorsFromValues(TorchFunctionMode):
    """These copy below the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor) and result.is_meta:
            raise WaitError(f"{function.__name__} copies with no pinned buffer.")
        return result


class _Event:
    def __init__(self, gpu):
        self._gpu, self._launches = gpu, gpu.launches

    def synchronize(self):
        self._gpu.queued_at_waits.append(self._gpu.launches - self._launches)


def as_on_a_gpu(encoder, _dtype=None):
    """A GPU's plan. Its compiled layer is one graph, which cannot wait, so a layer without attention stands in."""
    apply_compiled_layers(encoder, torch.float32)
    encoder.run_block = lambda block, x, queries, _: block(x, queries, lambda q, k, v: q + (k + v).sum(0))
