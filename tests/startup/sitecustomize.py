"""Python runs this as it starts, in every process that the tests start: see `conftest.py`.

Importing the libraries makes a million objects that live to the end. By default the garbage
collector goes through them again and again, and once more at the exit, which is a third of the
time of a short process.
"""

import atexit
import gc

gc.set_threshold(100_000, 50)
atexit.register(gc.freeze)
