import sys
import time

import pytest

from nbperf._compat import ticks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lines are sampled on Linux")


def test_blocks_that_are_shorter_than_a_period_are_sampled_in_proportion():
    seen, began = [], time.perf_counter()
    for _ in range(150):
        with ticks.ticking(lambda frame, seconds: seen.append(seconds)):
            time.sleep(0.002)
    assert len(seen) > 25 and 0.5 < sum(seen) / (time.perf_counter() - began) < 1.5
