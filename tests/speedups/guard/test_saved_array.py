import numpy as np
import pytest
import torch

from nbperf.speedups.guard.saved_array import SavedArray

ARRAYS = {
    "long rows": lambda: np.zeros((6, 1100)),
    "short rows": lambda: np.zeros((6, 3), "u1"),
    "one axis": lambda: np.full(6, np.nan),
    "channels moved last": lambda: np.zeros((6, 3, 30, 30), "u1").transpose(0, 2, 3, 1),
    "by columns": lambda: np.zeros((6, 1100), order="F"),
    "with gaps": lambda: np.zeros((12, 2200))[::2, ::2],
    "reversed": lambda: np.zeros((6, 1100))[::-1],
    "dates": lambda: np.zeros((6, 1100), "datetime64[s]"),
    "records with gaps": lambda: np.frombuffer(bytearray(range(144)), "i4,i4,i4")[["f1", "f2"]][::2],
    "a tensor": lambda: torch.zeros(6, 1100),
    "a transposed bfloat16 tensor": lambda: torch.zeros(1100, 6, dtype=torch.bfloat16).T,
}


@pytest.mark.parametrize("name", ARRAYS)
def test_a_change_shows_in_its_own_row_and_in_the_whole(name):
    saved = SavedArray(array := ARRAYS[name]())
    assert saved.holds() and saved.holds([4, -2])
    array[(4, *[-1] * (array.ndim - 1))] = 7
    assert saved.holds([0, 3, 5, -1]) and not (saved.holds() or saved.holds([1, 4]) or saved.holds([-2]))


@pytest.mark.parametrize("array", [np.array(["a", None]), np.array(0.0), torch.tensor(0.0), torch.tensor([False])])
def test_objects_and_single_values(array):
    assert (saved := SavedArray(array)).holds()
    array[...] = True
    assert not saved.holds()


def test_new_memory_or_a_new_shape_is_a_change():
    tensor, array = torch.zeros(4), np.zeros(4)
    saved = [SavedArray(each) for each in (tensor, array, np.zeros((0, 3)))]
    tensor.data = torch.ones(4)
    array.resize((2, 2), refcheck=False)
    assert [each.holds() for each in saved] == [False, False, True]


@pytest.mark.parametrize("length", [0, 4])
def test_a_saved_tensor_can_still_grow(length):
    saved = SavedArray(tensor := torch.zeros(length, pin_memory=torch.cuda.is_available()))
    assert saved.holds()
    assert len(tensor.resize_(1000)) == 1000 and not saved.holds()
