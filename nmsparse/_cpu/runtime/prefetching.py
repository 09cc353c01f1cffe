"""Prefetching the next vectors from within the micro-kernel, so that they arrive during this arithmetic.

The micro-kernel prefetches one address in each of its steps. A burst of more than a few would stall it.
"""

from typing import Any

from .jit import helper, inline
from .processor import LINE_BYTES

# A queue is a row of integers: a header, and up to three regions, each of equally spaced runs of bytes.
_TOP, _PACE, _DONE, _IDLE = range(4)
_START, _LENGTH, _STRIDE, _RUNS = range(4)
_RECORD = 4
QUEUE_FIELDS = 4 * _RECORD


@inline
def reset_queue(queue: Any, idle: int) -> None:
    """Empty a queue. While it is empty, it gives out the address ``idle``, which should be in cache."""
    queue[_TOP] = queue[_PACE] = queue[_DONE] = 0
    queue[_IDLE] = idle


@helper
def enqueue(queue: Any, address: int, length: int, stride: int, runs: int, steps: int) -> None:
    """Put memory at the front of a queue, all of which should arrive within ``steps`` steps."""
    if length == stride:
        length, runs = length * runs, 1
    if length > 0 and runs > 0:
        queue[_TOP] += _RECORD
        queue[_PACE] = min(queue[_PACE] + length * runs // steps + 1, LINE_BYTES)
        region = queue + queue[_TOP]
        region[_START], region[_LENGTH], region[_STRIDE], region[_RUNS] = address, length, stride, runs


@inline
def next_prefetch(queue: Any, steps: int) -> tuple[int, int]:
    """An address to prefetch, and how far to move it in each of the next steps."""
    if queue[_TOP] == 0:
        return queue[_IDLE], 0
    region, done, pace = queue + queue[_TOP], queue[_DONE], queue[_PACE]
    at, left = region[_START] + done, region[_LENGTH] - done
    if pace * steps < left:
        queue[_DONE] = done + pace * steps
        return at, pace
    queue[_DONE] = 0
    region[_START] += region[_STRIDE]
    region[_RUNS] -= 1
    if region[_RUNS] == 0:
        queue[_TOP] -= _RECORD
    return at, min((left + LINE_BYTES) // steps, LINE_BYTES)
