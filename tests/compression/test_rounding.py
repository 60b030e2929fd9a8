import pytest
import torch

from repyolo.compression.rounding import balanced


@pytest.mark.parametrize("shape", [(16, 3, 3, 3), (8, 256, 1, 1), (8, 1, 3, 3), (4, 3, 6, 6), (4, 1, 1, 1)])
def test_weights_land_on_the_grid_and_keep_their_sums(shape):
    kernel = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    step = kernel.abs().amax((1, 2, 3), keepdim=True) / 127
    before, after = kernel / step, balanced(kernel) / step
    torch.testing.assert_close(after, after.round(), atol=1e-4, rtol=0)
    assert after.abs().amax((1, 2, 3)).round().eq(127).all()
    assert (after - before).abs().max() < 1
    assert (after - before).sum((2, 3)).abs().max() < 1
    assert (after - before).sum((1, 2, 3)).abs().max() < 0.501


def test_a_dead_channel_stays_zero():
    assert not balanced(torch.zeros(2, 3, 3, 3)).any()
