"""What the server of the tests' forks imports once, so that no fork has to."""

import gc

gc.disable()

import clevercsv  # noqa: E402, F401
import matplotlib.backends.backend_agg  # noqa: E402
import matplotlib.backends.backend_svg  # noqa: E402, F401
import pytest  # noqa: E402, F401
import sklearn.datasets  # noqa: E402, F401

from lvm_lightning.cli import compare, prediction, run, sweeper  # noqa: E402, F401
from lvm_lightning.core.numerics import threads  # noqa: E402
from lvm_lightning.runs import comparison, ranking  # noqa: E402, F401

threads._blas()  # which looks through every loaded library
gc.freeze()  # or a fork's first full collection would copy every page
gc.set_threshold(50_000)
gc.enable()
