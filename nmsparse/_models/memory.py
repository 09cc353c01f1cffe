"""Refusing work that cannot fit in memory, and saying so in one line if it runs out all the same."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@contextmanager
def needing_memory(needed: int, device: torch.device, work: str, advice: str) -> Iterator[None]:
    """Wrap `work`, which cannot do with fewer than `needed` more bytes on the device."""
    need = f"{work} needs at least {needed / 1e9:.1f} GB of memory on {device}"
    if needed > (free := free_memory(device)):
        raise MemoryError(f"{need}, and {free / 1e9:.1f} GB is free; {advice}")
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has a class for this on a GPU only.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(
                f"{need}, and the {free / 1e9:.1f} GB that was free ran out; {advice}"
            ) from None
        raise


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
