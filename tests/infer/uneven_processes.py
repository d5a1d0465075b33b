"""One of two processes that differ, fail, and end apart."""

import sys
import time

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from jax._src.distributed import global_state
from jax.experimental.multihost_utils import process_allgather
from numpy.testing import assert_allclose
from numpyro.infer import MCMC

from numpyro_coarea import CoCoS, ConstraintError, constraint, run_distributed
from numpyro_coarea.infer import distributed

address, index = sys.argv[2], int(sys.argv[4])
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, index, **options)


def model(total):
    constraint("total", numpyro.sample("x", dist.Normal().expand([3])).sum(), obs=total)


class Hindered(MCMC):
    def run(self, *args):
        self.hindrance(lambda: MCMC.run(self, *args))


def run(total=3.0, draws=5, hindrance=lambda go: go()):
    kernel = CoCoS(model, proposal="random_walk")
    mcmc = Hindered(kernel, num_warmup=5, num_samples=draws, progress_bar=False)
    mcmc.hindrance = hindrance
    return run_distributed(mcmc, jax.random.key(0), total)


with pytest.raises(ConstraintError, match="differ in their model or data"):
    run(total=[3.0, -3.0][index])
with pytest.raises(ConstraintError, match="differ in their num_samples"):
    run(draws=5 + index)
with pytest.raises([ConstraintError, ZeroDivisionError][index], match="division by zero"):
    run(hindrance=lambda go: 1 / (1 - index))


def linger(go):
    go()
    time.sleep(3 * index)
    store.key_value_set(f"finished/{index}", "yes")


def gather(*args, **kwargs):
    assert len(store.key_value_dir_get("finished")) == 2  # a collective waits only 30 seconds
    return process_allgather(*args, **kwargs)


store, distributed.process_allgather = global_state.client, gather
everyone = run(hindrance=linger)
assert_allclose(everyone.get_samples()["x"].sum(axis=1), [3] * 10, atol=1e-3)
jax.distributed.shutdown()
