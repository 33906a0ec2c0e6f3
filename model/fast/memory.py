"""The C library's allocator, set for a process that runs a wide model on a CPU."""

import ctypes
import platform

from longhist.model.fast.precision import MIN_WIDTH
from longhist.model.network.encoder import Encoder

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory(encoder: Encoder) -> None:
    """glibc hands each large tensor back to the kernel, and faulting the next one in can take a third of a step.

    From here on the process stays at its peak size, so this is for batch jobs, and not for a ranker.
    """
    if encoder.device.type == "cpu" and encoder.widen.out_features >= MIN_WIDTH and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
