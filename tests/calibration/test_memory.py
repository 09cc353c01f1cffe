"""Calibration's resident memory stays near what it holds."""

import platform

import psutil
import pytest
import torch

from nmsparse._calibration import memory
from nmsparse._calibration.trace.replay import Replay, check_replay
from nmsparse._calibration.trace.runner import Runner
from tests.tiny_models import make_model


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="another allocator")
def test_a_large_process_returns_the_holes_in_its_heap(monkeypatch):
    monkeypatch.setattr(memory, "_LARGE_PROCESS", 0)
    memory.return_freed_memory()
    pieces = [torch.ones(1 << 14) for _ in range(2048)]  # 134 MB, each too small for a mapping of its own
    pieces = pieces[::16]
    before = psutil.Process().memory_info().rss
    memory.return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 60e6


def test_the_hidden_states_stay_in_one_place_from_block_to_block():
    runner, window = Runner(make_model("llama"), torch.device("cpu")), torch.arange(16)[None]
    replay, places = Replay(runner, [window], check_replay(runner, window)), []
    with runner.outside():
        replay.enter(runner.stacks[0])
        for block in runner.blocks:
            places += replay._batches[0].items.values()
            replay.advance(block, 0, replay.run(block, 0))
    assert len(places) > 1
    assert len({state.data_ptr() for state in places}) == 1
