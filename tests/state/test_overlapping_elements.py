"""A tensor whose own elements share memory, as an expanded one's do, keeps that where the file's values allow."""

import numpy as np
import pytest
import torch

import warmstart as ws

VIEWS = pytest.mark.parametrize("view", [lambda base: base.expand(5, 6), lambda base: base.unfold(0, 3, 1)])
pytestmark = pytest.mark.filterwarnings("error")


@VIEWS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("names", [("base", "view"), ("view",)], ids=str)
def test_a_view_that_was_saved_alike_still_follows_its_base(view, dtype, names, path):
    def state_of(base):
        return {name: base if name == "base" else view(base) for name in names}

    ws.save(state_of(torch.arange(6.0)), path)
    base = torch.zeros(6, dtype=dtype)
    state = ws.restore(state_of(base), path, cast=True)
    base += 1
    assert torch.equal(state["view"], view(torch.arange(1, 7, dtype=dtype)))


@VIEWS
def test_a_view_that_cannot_hold_the_values_gets_memory_of_its_own_and_a_warning(view, path):
    live = view(base := torch.zeros(6))
    ws.save({"view": (saved := torch.rand(live.shape))}, path)
    with pytest.warns(UserWarning, match="view.+no longer follows"):
        ws.restore({"view": live}, path)
    assert torch.equal(live, saved) and not base.any()


def test_numpy_windows_that_cannot_hold_the_values_are_replaced(path):
    ws.save({"view": (saved := np.arange(12.0).reshape(4, 3))}, path)
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(6), 3, writeable=True)
    with pytest.warns(UserWarning, match="view.+no longer follows"):
        assert np.array_equal(ws.restore({"view": windows}, path)["view"], saved)
