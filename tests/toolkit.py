"""Find the parts of the CUDA toolkit that work without a GPU."""

import functools

from cuda import pathfinder


@functools.cache
def include_flags():
    """Return the compiler flags that find ``cuda_fp16.h`` and what it includes."""
    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    return tuple(f"-I{folder}" for folder in folders if folder)


def program(name):
    """Return the path of a tool such as ``cuobjdump``."""
    path = pathfinder.find_nvidia_binary_utility(name)
    if path is None:
        raise FileNotFoundError(f"{name} was not found; install nmsparse[test]")
    return path
