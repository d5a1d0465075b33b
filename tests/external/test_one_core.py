"""A solver of 200,000 inputs where XLA has one thread. The other tests have two devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it pins a process to one core")


@pytest.mark.parametrize(
    "words",
    [
        "float32 called in_local_precision",
        pytest.param("float32 sampled", marks=pytest.mark.slow),
        pytest.param("float64 called sampled", marks=pytest.mark.slow),
    ],
)
def test_a_large_solver_neither_hangs_nor_fills_a_square(words):
    command = [sys.executable, Path(__file__).with_name("one_core.py"), *words.split()]
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    result = subprocess.run(command, env=plain, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout) < 3000  # megabytes at the peak, where a square takes 160,000
