"""Flat latents under curved rows and likelihoods are refused if unbounded, and only then."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import normal, slow_but, start

from numpyro_coarea import ConstraintError, constraint, inequality

REAL, POSITIVE = dist.constraints.real, dist.constraints.positive


def flat(support, size, rows, also=lambda f: None):
    def model():
        f = numpyro.sample("f", dist.ImproperUniform(support, (), (size,)))
        constraint("c", jnp.stack(rows(f)))
        also(f)

    return model


def read(law):
    return lambda f: numpyro.sample("reading", law(f), obs=1.0)


UNBOUNDED = {
    "a power": (flat(POSITIVE, 4, lambda f: [f[0] - f[1] ** 2, f[2] + f[3] - 1]), "01"),
    "a hyperbola": (flat(POSITIVE, 2, lambda f: [f[0] * f[1] - 1]), "01"),
    "a parabola": (flat(REAL, 3, lambda f: [f[0] - f[1] ** 2, f[2] - normal("x")]), "01"),
    "saturated": (
        flat(REAL, 2, lambda f: [f[1] - 1], read(lambda f: dist.Normal(jnp.tanh(f[0])))),
        "0",
    ),
}
BOUNDED = {
    "a circle": flat(REAL, 2, lambda f: [f @ f - 1]),
    "a heavy tail": flat(REAL, 2, lambda f: [f[0] - f[1] ** 3], read(lambda f: dist.Cauchy(f[1]))),
    "a far bound": flat(
        POSITIVE, 2, lambda f: [jnp.log(f[0] / f[1])], lambda f: inequality("b", f @ f, upper=1e30)
    ),
    "a state": flat(REAL, 1, lambda f: [jnp.arcsinh(f[0]) - 5 * normal("x")]),
}


@pytest.mark.parametrize("case", slow_but([0], UNBOUNDED))
def test_unbounded_latents_are_named(case):
    model, entries = UNBOUNDED[case]
    names = ", ".join(rf"'f'\[{entry}\]" for entry in entries)
    with pytest.raises(ConstraintError, match=f"improper: {names} can grow.*unbounded"):
        start(model)


@pytest.mark.parametrize("case", slow_but([1], BOUNDED))
def test_others_are_not_refused(case):
    assert np.isfinite(start(BOUNDED[case]).z["f"]).all()
