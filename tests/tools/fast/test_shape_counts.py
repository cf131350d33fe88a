import pytest
import torch

from nbperf.tools.fast.shape_counts import ShapeCounts


def share_of_last(shapes):
    shape_counts = ShapeCounts()
    for each in shapes:
        shape_counts.count(each, has_graph=False)
    return shape_counts.share_to_come(shapes[-1])


@pytest.mark.parametrize(
    ("shapes", "share"),
    [("aaaaaaaaab", 0), ("abcdefghij", 0), ("ababcdefgh", 2 * 2 / 6 / 10), ("abcdefghaa", 2 / 10), ("aabbccd", 0)],
    ids=["a short batch", "none returns", "others have returned", "it has returned", "few shapes"],
)
def test_a_shape_is_expected_as_it_or_others_have_returned(shapes, share):
    assert share_of_last(shapes) == pytest.approx(share)


def test_under_cudnn_benchmark_a_new_shape_has_to_run_first(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert share_of_last("ababcdefgh") == 0


def test_calls_that_a_graph_serves_ask_for_no_other():
    shape_counts = ShapeCounts()
    for has_graph in (False, True, True, True, False):
        shape_counts.count("a", has_graph)
    assert shape_counts.share_to_come("a") == 1 / 5
