"""A value that rests on its bound is refused, wherever the posterior lies, and no other is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import normal, slow_but, start

from numpyro_coarea import ConstraintError, constraint, inequality


def read(value, lower=0.0, upper=0.5, reading=-2.0, size=(), scale=1.0):
    """The prior has no mass where the reading puts z."""

    def model(reading=reading):
        z = normal("z", *size, loc=4.0, scale=scale)
        numpyro.sample("reading", dist.Normal(z, 0.7), obs=reading)
        inequality("b", value(z), lower, upper)

    return model


def moved_by_an_equation():
    z = normal("z", 2)
    constraint("far", z.sum(), obs=1000.0)
    inequality("b", jnp.minimum(z[0] - 500, 0.1), upper=0.1)


def under_a_latent_cap():
    cap = normal("cap", loc=9.0)
    inequality("b", jnp.minimum(normal("z"), cap), upper=cap)


def an_empty_store():
    step = lambda store, rain: (jnp.maximum(store + rain, 0),) * 2  # noqa: E731
    inequality("b", jax.lax.scan(step, 9.0, normal("rain", 6))[1], 0, 20)


TIED = {
    "maximum": read(lambda z: jnp.maximum(z, 0)),
    "clip": read(lambda z: jnp.clip(z, -20, 12), None, 12, reading=20.0),
    "squared": read(lambda z: jax.nn.relu(z) ** 2),
    "switched off": read(lambda z: jnp.where(z < -1, 0, z), upper=None),
    "rounded": read(jnp.floor, -3, None),
    "dead band": read(lambda z: jnp.maximum(abs(z + 2) - 0.01, 0), upper=None),
    "a vague prior": read(lambda z: jax.nn.relu(abs(z + 2) - 0.1), upper=None, scale=1e6),
    "counted, vaguely": read(jnp.floor, 3, 5, scale=1e4),
    "all of many": read(lambda z: jax.nn.relu(z).sum(), upper=None, size=(20,)),
    "tiny units": read(lambda z: 1e-12 * (z + abs(z)), upper=None),
    "an equation": moved_by_an_equation,
    "a latent cap": under_a_latent_cap,
    "a loop": an_empty_store,
}
UNTIED = {
    "softplus": read(jax.nn.softplus),
    "saturated": read(lambda z: jax.nn.sigmoid(abs(z + 9) - 9), 0, 1),
    "another plateau": read(lambda z: jnp.maximum(z, 0), 0.1, None),
    "abs": read(abs, upper=None),
    "a guard": read(lambda z: jnp.where(jnp.cosh(z) > 0, 1 / (1 + z**2), 0)),
    "a large offset": read(lambda z: 1000 + jnp.maximum(z, -50), 999, None),
}


@pytest.mark.parametrize("case", slow_but([0], TIED))
def test_a_tie_is_refused(case):
    with pytest.raises(ConstraintError, match=r"Site 'b'.* equals its bound exactly"):
        start(TIED[case])


@pytest.mark.parametrize("case", slow_but([0], UNTIED))
def test_no_other_value_is(case):
    assert all(np.isfinite(z) for z in start(UNTIED[case]).z.values())


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("case", ["maximum", "rounded", "softplus", "saturated", "a large offset"])
def test_in_single_precision(case):
    (test_a_tie_is_refused if case in TIED else test_no_other_value_is)(case)


@pytest.mark.slow
def test_under_an_outer_jit():
    with pytest.raises(Exception, match="equals its bound exactly"):
        jax.block_until_ready(jax.jit(lambda y: start(TIED["maximum"], y).z)(-2.0))
