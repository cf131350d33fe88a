"""For every Python that the tests start, so that it starts and ends sooner."""

import atexit
import gc
import sys

# Collecting garbage takes a third of the time to import torch and to exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
# jsonschema does without it. It builds its parsers for two seconds, in each process that reads a notebook.
sys.modules["rfc3987_syntax"] = None
