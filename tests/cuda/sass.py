"""Build a kernel as CuPy would, with no GPU, and read its machine code and resource usage."""

import collections
import functools
import mmap
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from nmsparse._cuda import runtime
from tests import emulator, toolkit

ARCHITECTURES = ("sm_80", "sm_90")
H100 = runtime.Limits(multiprocessors=132, shared_per_block=227 << 10, shared_per_multiprocessor=228 << 10)
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)(.*?);", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, such as LDG.E.128
    operands: str


class MachineCode(NamedTuple):
    instructions: list[Instruction]
    registers: int
    local_bytes: int  # the stack frame, which holds spills and arrays indexed at run time
    static_shared: int

    def count(self, pattern):
        """Count the instructions whose opcode starts with a regular expression."""
        return sum(bool(re.match(pattern, instruction.opcode)) for instruction in self.instructions)

    def loop_ranges(self):
        """Return the addresses of each loop, in the order in which the loops end."""
        ranges = []
        for address, opcode, operands in self.instructions:
            target = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode.startswith("BRA") else None
            if target and (start := int(target[1], 16)) < address:
                ranges.append(range(start, address + 1))
        return ranges

    def loops(self):
        """Return the count of each opcode in the body of each loop, shortest loop first."""
        ranges = sorted(self.loop_ranges(), key=len)
        return [collections.Counter(i.opcode for i in self.instructions if i.address in r) for r in ranges]


class Launch(NamedTuple):
    kernel: runtime.Kernel
    grid: int | tuple[int, ...]
    threads: int
    args: tuple
    shared: int = 0


def hollow(shape, dtype):
    """Return a contiguous, aligned array that takes no memory until it is written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE))


def launches(call, limits=H100):
    """Return the launches that ``call()`` asks of the CUDA back end for NumPy arrays, and run none."""
    recorded = []
    with pytest.MonkeyPatch.context() as patch:
        emulator.install(patch)
        patch.setattr(runtime, "empty", hollow)
        patch.setattr(runtime, "contiguous_copy", lambda array: hollow(array.shape, array.dtype))
        patch.setattr(runtime, "limits", lambda: limits)
        patch.setattr(runtime, "launch", lambda *args, **kwargs: recorded.append(Launch(*args, **kwargs)))
        call()
    return recorded


@functools.cache
def machine_code(kernel, architecture):
    """Compile a ``runtime.Kernel`` for ``sm_80`` or ``sm_90``."""
    cubin = compile_cubin(runtime.source(kernel.file), kernel.expression, architecture)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        listing = subprocess.run(
            [toolkit.program("cuobjdump"), "--dump-sass", "--dump-resource-usage", path],
            env=os.environ | {"NVDISASM_PATH": str(Path(toolkit.program("nvdisasm")).parent)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    instructions = [Instruction(int(at, 16), op, rest) for at, op, rest in _INSTRUCTION.findall(listing)]
    assert instructions, f"no machine code for {kernel.expression}"
    usage = re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", listing)
    registers, stack, shared, local = map(int, usage.groups())
    return MachineCode(instructions, registers, stack + local, shared)


def compile_cubin(source, expression, architecture):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.addNameExpression(program, expression)
        options = [*runtime.COMPILE_OPTIONS, *CUPY_OPTIONS, *toolkit.include_flags(), f"-arch={architecture}"]
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            raise RuntimeError(f"{expression} does not compile:\n{nvrtc.getProgramLog(program)}") from None
        return nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte
    finally:
        nvrtc.destroyProgram(program)
