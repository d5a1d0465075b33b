"""Studies too long for the tests. Run each as `python -m benchmarks.NAME` from the checkout."""

import os

# Before NumPy loads: on small problems BLAS threads only burn CPU time, which is what we measure.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
