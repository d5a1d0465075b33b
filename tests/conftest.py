import gc
import os
import threading
from functools import cache
from importlib.metadata import version

# Before NumPy and JAX load: BLAS threads only fight each other on problems this small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# A core for each worker. That is a little faster, and meets the faults that JAX has on one core.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})
# The suite's time goes on compiling, which these flags make twice as fast.
flags = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
flags += " --xla_cpu_parallel_codegen_split_count=1"  # the other worker has the other core
if int(version("jaxlib").split(".")[1]) < 11:
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)

import jax
import pytest
from jax._src.interpreters import mlir

pytest.register_assert_rewrite("support")

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_traceback_in_locations_limit", 0)  # which only a profiler would read
gc.set_threshold(100_000, 20, 20)  # tracing makes many objects, and few of them are garbage

# JAX loads every MLIR dialect anew for each program, which is most of the work of lowering a small
# one. Here the programs of a thread share a context, unless one is lowered inside another.
_new_context = mlir.make_ir_context
_context_of = cache(lambda thread: _new_context())
mlir.make_ir_context = lambda: (
    _context_of(threading.get_ident()) if mlir.ir.Context.current is None else _new_context()
)


def pytest_configure(config):
    """Tests share models, so let them share what is compiled, across workers and runs."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    """What has been imported stays for good, so the collector need not walk it again."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Unoptimised code compiles in half the time again, and on small arrays it runs as fast."""
    is_plain = not item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", is_plain)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_plain)  # for the processes that it starts


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
    _context_of.cache_clear()  # which keeps every constant that it has met


@pytest.fixture
def recompiled():
    """For a test that changes compiled code, which is otherwise shared by models of one form."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield
