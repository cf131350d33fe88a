"""The quick check of saved values."""

import numpy as np
import torch

from nbperf.speedups.guard.saved_values import SavedValues


def test_new_memory_at_the_old_address_is_a_change():
    """An allocator gives it back to the second of two assignments to `.data`."""
    block = np.ones(4, "f4")
    weight, saved = torch.nn.Parameter(torch.from_numpy(block)), SavedValues()
    saved.add_tensor(weight, "weight")
    weight.data = weight.data.mul_(2)
    assert saved.hold()
    weight.data = torch.from_numpy(block)
    assert weight.data_ptr() == block.ctypes.data and saved.first_change() == "weight"


def test_a_classs_attributes_are_put_back():
    kind, saved = type("Settings", (), {"gain": 1}), SavedValues()
    for name in ("gain", "late"):
        saved.add_item(saved.attributes_of(kind), name, name)
    kind.gain = kind.late = 2
    assert not saved.hold()
    saved.restore()
    assert saved.hold() and kind.gain == 1 and not hasattr(kind, "late")
