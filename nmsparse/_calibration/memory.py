"""Refusing work that cannot fit in memory, and saying so in one line if it runs out all the same."""

import ctypes
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

WIDE = torch.float32.itemsize

_MODEST_HOST_MEMORY = 3 << 29
_LARGE_PROCESS = 2 << 30  # a smaller one would lose more to page faults than it gains
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class MemoryNeed(NamedTuple):
    """Some `work` cannot do with fewer than `min_bytes` more bytes on the device."""

    work: str
    min_bytes: int
    device: torch.device
    advice: str

    def require(self) -> None:
        if self.min_bytes > (free := free_memory(self.device)):
            raise self._error(f"{free / 1e9:.1f} GB is free")

    @contextmanager
    def met(self) -> Iterator[None]:
        """Wrap the work."""
        self.require()
        free = free_memory(self.device)
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise self._error(f"the {free / 1e9:.1f} GB that was free ran out") from None
            raise

    def _error(self, supply: str) -> MemoryError:
        need = f"{self.work} needs at least {self.min_bytes / 1e9:.1f} GB of memory on {self.device}"
        return MemoryError(f"{need}, and {supply}; {self.advice}")


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a class for this on a GPU only."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def wide_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """What float32 copies of the distinct ones would take."""
    return WIDE * sum(tensor.numel() for tensor in {id(tensor): tensor for tensor in tensors}.values())


def spare_memory(device: torch.device, needed: int) -> int:
    """What work that needs this much may spend on not computing things twice. No result depends on it."""
    half = free_memory(device) // 2
    return max(0, (half if device.type == "cuda" else min(half, _MODEST_HOST_MEMORY)) - needed)


def return_freed_memory() -> None:
    """Call between batches: glibc keeps the holes that they leave in its heap, and may never fill them."""
    if platform.libc_ver()[0] == "glibc" and psutil.Process().memory_info().rss > _LARGE_PROCESS:
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def free_memory(device: torch.device) -> int:
    """The most that this process could still get."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process()
    swap = psutil.swap_memory().free
    bounds = [psutil.virtual_memory().available + swap]
    with suppress(OSError, ValueError):  # no container, or "max"
        bounds.append(int(_CONTAINER_LIMIT.read_text()) + swap)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        bounds.append(limit - process.memory_info().vms)
    return max(0, min(bounds))
