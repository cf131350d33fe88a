import pytest
import torch

from nbperf._compat import graphs
from nbperf.speedups.graphs import branches


def test_a_kernel_that_is_no_operator_rules_branches_out_and_leaves_the_gpu_usable():
    from triton_kernels import tile_product

    def run():
        result = torch.empty_like(x)
        tile_product[1,](x * 2, x, result, "ieee")
        return result + 1

    x = torch.eye(64, device="cuda")
    expected, device = run(), x.device
    with pytest.raises(RuntimeError, match="outside torch's operators"):
        graphs.record(device, branches.branching(device)(run))
    replay, found = graphs.record(device, run)
    replay()
    assert torch.equal(found, expected) and torch.cuda.current_stream() == torch.cuda.default_stream()
