"""For every Python that the tests start, so that it starts, compiles and ends sooner."""

import atexit
import gc
import os
import sys

# Collecting garbage takes a third of the time to import torch and to exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
# Inductor takes a third less time without vector instructions, and no test needs quick kernels. torch 2.6 ignores this.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# jsonschema does without it. It builds its parsers for two seconds, in each process that reads a notebook.
sys.modules["rfc3987_syntax"] = None
