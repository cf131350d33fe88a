import pytest
import torch

from nbperf._compat.flags import Flags


@pytest.fixture(autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    flags = Flags()
    yield
    flags.restore()
    torch.cuda.empty_cache()
