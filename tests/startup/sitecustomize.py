"""For every Python that the tests start. Collecting garbage takes a third of the time to import torch and to exit."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
