"""A GPU's fast matrix products would blur the surface, so none may be left at the default."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal, run, slow_but

from numpyro_coarea import CoCoS, CoCoSMC, constraint, diagnose

MATRIX = np.random.default_rng(0).normal(size=(40, 60))


@jax.custom_vjp
def product(x):
    return MATRIX @ x


product.defvjp(lambda x: (product(x), None), lambda _, cotangent: (cotangent @ MATRIX,))


def dense():
    constraint("c", product(normal("x", 60)))


def banded():
    constraint("c", jnp.diff(normal("u", 201)) - normal("source", 200))


@pytest.mark.parametrize("model", slow_but([0], [dense, banded]))
def test_every_product_of_an_iteration(model):
    kernel = CoCoS(model, proposal="hmc")
    state = kernel.init(jax.random.key(0), 10, None, (), {})
    program = jax.jit(lambda state: kernel.sample(state, (), {})).lower(state).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products
    assert all("HIGHEST, HIGHEST" in product for product in products)


@pytest.mark.slow
def test_every_run_of_the_model():
    seen = set()

    def model():
        seen.add(jax.config.jax_default_matmul_precision)
        constraint("c", normal("x", 2).sum())

    diagnose(run(model, draws=20, warmup=20))
    CoCoSMC(model, num_particles=100).run(jax.random.key(0))
    assert seen == {"highest"}
    assert jax.config.jax_default_matmul_precision is None
