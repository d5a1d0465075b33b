"""`leave_one_out` where ArviZ has no tail to fit, and under a user's settings of ArviZ."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import numpy as jnp
from scipy import integrate, stats
from support import normal, run

from numpyro_coarea import constraint
from numpyro_coarea.diagnostics import leave_one_out

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def clipped():
    x = normal("x", 2)
    constraint("total", x.sum(), obs=0.0)
    numpyro.sample("y", dist.Normal(jnp.maximum(x[0], 0), 2), obs=3.0)


def test_a_clipped_reading_under_the_deviance_scale():
    def joint(x):
        return stats.norm.pdf(3, max(x, 0), 2) * stats.norm.pdf(x, 0, 0.5**0.5)

    mcmc = run(clipped, draws=2000, warmup=200, proposal="hmc")
    settings = {"stats.ic_scale": "deviance", "stats.ic_pointwise": False}
    with az.rc_context({name: settings[name] for name in settings if name in az.rcParams}):
        found = leave_one_out(mcmc, sites="y")
    right = np.log(integrate.quad(joint, -6, 6, points=[0])[0])
    assert found.elpd == pytest.approx(right, abs=4 * found.standard_error)
    assert found.standard_error < 0.02
    assert not found.warning
