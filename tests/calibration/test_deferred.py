import torch

from nmsparse._calibration.trace import deferred
from nmsparse._calibration.trace.deferred import Deferred


def test_it_is_read_once_if_used_and_computes_like_the_widened_tensor(monkeypatch):
    monkeypatch.setattr(deferred, "_SLICE_VALUES", 24)
    torch.manual_seed(0)
    table, x, reads = torch.randn(10, 8).bfloat16(), torch.randn(2, 3, 8), []
    lazy = Deferred(lambda: reads.append(1) or table, table, torch.device("cpu"))
    assert (lazy.shape, lazy.dtype, reads) == (table.shape, torch.float32, [])
    for use in (
        lambda w: torch.nn.functional.embedding(torch.tensor([[9, 0]]), w),
        lambda w: torch.nn.functional.linear(x, w),
        lambda w: torch.nn.functional.linear(x, w, torch.ones(10)),
        lambda w: w[2:] * 2,
    ):
        torch.testing.assert_close(use(lazy), use(table.float()))
    assert reads == [1]
