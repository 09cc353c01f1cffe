"""Products in cuSPARSELt with plans that are kept, where PyTorch's own call builds one each time."""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from .._compat import cslt_sparse_mm

MAX_PLANS = 64
"""For each thread and device."""

# From cusparseLt.h, cusparse.h and library_types.h.
_FIRST_VERSION = 600  # Earlier ones number the compute types differently.
_OPAQUE_BYTES = 16384  # Its structures have had 512 to 13,072 bytes.
_ALIGNMENT = 16
_DTYPES = {torch.float16: 2, torch.bfloat16: 14}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_PLAIN, _TRANSPOSED = 0, 1
_COMPUTE_32F = 2
_HALF_SPARSE = _DEFAULT_ALGORITHM = _CONFIG_ID = 0

_per_thread = threading.local()


@functools.cache
def library() -> Any:
    """The copy of cuSPARSELt that PyTorch has loaded, or None if that cannot be reached."""
    if (torch.backends.cusparselt.version() or 0) < _FIRST_VERSION or torch.version.hip:
        return None
    try:
        return ctypes.CDLL("libcusparseLt.so.0")
    except OSError:
        return None


def multiply(compressed: Tensor, rows: int, x: Tensor) -> Tensor:
    """x·Wᵀ for a contiguous x, and a W of so many rows that PyTorch has compressed."""
    if library() is None:
        return cslt_sparse_mm(compressed, x.T, transpose_result=True)
    x = x.clone() if x.data_ptr() % _ALIGNMENT else x
    with torch.cuda.device_of(x):
        planners = vars(_per_thread)  # A handle serves one device, and is not safe across threads.
        if x.device not in planners:
            handle = _Opaque()
            _call("Init", handle)
            planners[x.device] = functools.lru_cache(MAX_PLANS)(functools.partial(_Plan, handle))
        return planners[x.device](x.dtype, rows, *x.shape).run(compressed, x)


def _call(name: str, *arguments: Any) -> None:
    status = getattr(library(), f"cusparseLt{name}")(*arguments)
    if status:
        raise RuntimeError(f"cusparseLt{name} failed with cusparseStatus_t {status}")


class _Opaque:
    """Aligned memory for one of cuSPARSELt's structures. ctypes passes it as its address."""

    def __init__(self) -> None:
        self._memory = ctypes.create_string_buffer(_OPAQUE_BYTES + _ALIGNMENT)
        start = ctypes.addressof(self._memory)
        self._as_parameter_ = c_void_p(start + -start % _ALIGNMENT)


class _Plan:
    def __init__(self, handle: _Opaque, dtype: torch.dtype, rows: int, vectors: int, columns: int) -> None:
        self._handle, self._shape = handle, (vectors, rows)
        self._parts: list[
            tuple[_Opaque, Any]
        ] = []  # They point to each other, so all live as long as the plan.

        def create(init: str, destroy: str | None, *arguments: Any) -> _Opaque:
            part = _Opaque()
            _call(init, handle, part, *arguments)
            self._parts.append((part, destroy and getattr(library(), f"cusparseLt{destroy}", None)))
            return part

        def matrix(kind: str, shape: tuple[int, int], order: int, *extra: int) -> _Opaque:
            sizes = map(c_int64, (*shape, shape[1] if order == _ROW_MAJOR else shape[0]))
            layout = *sizes, c_uint32(_ALIGNMENT), _DTYPES[dtype], order, *extra
            return create(f"{kind}DescriptorInit", "MatDescriptorDestroy", *layout)

        # The sparse operand comes first, so this is W·xᵀ, and its columns are the rows of the result.
        w = matrix("Structured", (rows, columns), _ROW_MAJOR, _HALF_SPARSE)
        x = matrix("Dense", (vectors, columns), _ROW_MAJOR)
        y = matrix("Dense", (rows, vectors), _COLUMN_MAJOR)
        product = create("MatmulDescriptorInit", None, _PLAIN, _TRANSPOSED, w, x, y, y, _COMPUTE_32F)
        algorithm = create("MatmulAlgSelectionInit", "MatmulAlgSelectionDestroy", product, _DEFAULT_ALGORITHM)
        # PyTorch pairs its compressed matrices with configuration 0.
        _call("MatmulAlgSetAttribute", handle, algorithm, _CONFIG_ID, byref(c_int(0)), c_size_t(4))
        self._plan = create("MatmulPlanInit", "MatmulPlanDestroy", product, algorithm)
        self._workspace = c_size_t()
        _call("MatmulGetWorkspace", handle, self._plan, byref(self._workspace))

    def run(self, compressed: Tensor, x: Tensor) -> Tensor:
        y, workspace = x.new_empty(self._shape), x.new_empty(self._workspace.value, dtype=torch.uint8)
        w_at, x_at, y_at, workspace_at = (c_void_p(t.data_ptr()) for t in (compressed, x, y, workspace))
        stream = c_void_p(torch.cuda.current_stream(x.device).cuda_stream)
        operands = byref(c_float(1)), w_at, x_at, byref(c_float(0)), y_at, y_at
        _call("Matmul", self._handle, self._plan, *operands, workspace_at, byref(stream), 1)
        return y

    def __del__(self) -> None:
        for part, destroy in reversed(self._parts):
            if destroy:
                destroy(part)
