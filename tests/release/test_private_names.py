"""What we take from other libraries' private parts. If one fails, its user here needs a change."""

import inspect
import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax._src import callback, distributed
from jax._src.lib import _jax
from jax.experimental import io_callback
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers, util
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from numpyro.infer.mcmc import MCMCKernel
from numpyro.primitives import _PYRO_STACK

from numpyro_coarea._util.deferred import blackjax
from numpyro_coarea.infer.loops import forget_loops
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors


class Counter(MCMCKernel):
    sample_field, default_fields, traces = "real", ("real",), 0

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        return jnp.zeros(())

    def sample(self, state, model_args, model_kwargs):
        self.traces += 1
        return state + 1


def counted(*args, has_bar=False, **kwargs):
    mcmc = MCMC(Counter(), num_warmup=0, num_samples=2)
    mcmc.progress_bar = has_bar
    mcmc.run(jax.random.key(0), *args, **kwargs)
    return mcmc


def test_the_stack_lists_the_active_handlers_from_the_outside_in():
    """model/enclosure.py and model/sites.py read it."""
    outer, inner = handlers.mask(mask=False), handlers.scale(scale=2.0)
    with outer, inner:
        assert _PYRO_STACK[-2:] == [outer, inner]


def test_a_masked_distribution_keeps_its_mask():
    """model/sites.py"""
    assert dist.Normal().expand([2]).mask(np.array([True, False]))._mask.tolist() == [True, False]


def test_sites_that_come_out_of_a_scan_are_marked():
    """model/bound.py, model/linear.py, model/series/priors.py and flows/data/simulation.py"""

    def model():
        start = numpyro.sample("start", dist.Normal())
        scan(lambda x, _: (numpyro.sample("x", dist.Normal(x)), None), start, None, length=2)

    trace = handlers.trace(handlers.seed(model, 0)).get_trace()
    assert ["_control_flow_done" in trace[name] for name in ("start", "x")] == [False, True]


def test_a_finished_run_keeps_its_arguments_and_states():
    """infer/run.py"""
    mcmc = counted(1, other=2)
    assert (mcmc._args, mcmc._kwargs, mcmc._last_state) == ((1,), {"other": 2}, 2)
    assert mcmc._jit_model_args is False
    assert mcmc._states["real"].tolist() == [[1, 2]]
    mcmc._states, mcmc._states_flat, mcmc._last_state = {"real": np.full((1, 1), 7)}, None, 8
    assert (mcmc.get_samples().tolist(), mcmc.last_state) == ([7], 8)


def test_a_compiled_loop_can_be_forgotten():
    """infer/loops.py. Otherwise data that change in place would go unnoticed."""
    mcmc = counted(has_bar=True)
    mcmc.run(jax.random.key(0))
    before = mcmc.sampler.traces
    forget_loops(mcmc.sampler)
    mcmc.run(jax.random.key(0))
    assert mcmc.sampler.traces > before


@pytest.mark.skipif(numpyro.__version__ < "0.22", reason="its loops are freed with their bodies")
def test_the_loop_without_a_bar_is_jitted_as_we_expect():
    """infer/loops.py frees its cache, which JAX finds by these options."""
    counted()
    assert jax.jit(util._fori_collect_loop, static_argnums=(0, 1), donate_argnums=3)._cache_size()


def test_dead_code_is_dropped_and_the_inputs_stay():
    """model/program.py and model/series/"""
    traced = jax.make_jaxpr(lambda a, b: (jnp.sin(a), jnp.cos(b)))(1.0, 1.0)
    pruned, _ = dce_jaxpr(traced.jaxpr, [True, False], instantiate=True)
    assert ([each.primitive.name for each in pruned.eqns], len(pruned.invars)) == (["sin"], 2)


def test_an_error_in_a_callback_is_recognised_and_logged_where_we_silence_it(caplog):
    """model/throws.py"""

    def throw(x):
        raise ZeroDivisionError("on purpose")

    solve = jax.jit(lambda x: jax.pure_callback(throw, x, x))
    with caplog.at_level(logging.ERROR), pytest.raises(Exception, match="CpuCallback"):
        solve(jnp.ones(1)).block_until_ready()
    assert "jax._src.callback" in [record.name for record in caplog.records]
    with pytest.raises(SolverRaised, match="on purpose"), catching_solver_errors():
        solve(jnp.ones(1)).block_until_ready()


def test_a_callback_has_an_effect_and_a_sharding_as_jax_gives_its_own():
    """_util/callbacks.py"""
    program = jax.make_jaxpr(lambda: io_callback(lambda: None, None))()
    assert program.effects == {callback._IOEffect}
    names = list(inspect.signature(callback._callback_op_sharding).parameters)
    assert names == ["axis_context", "sharding", "avals_out"]


def test_the_coordinator_keeps_values_for_other_processes():
    """infer/distributed.py"""
    assert distributed.global_state.client is None
    assert {"key_value_set", "blocking_key_value_get"} <= set(dir(_jax.DistributedRuntimeClient))


def test_the_tree_builder_takes_our_own_integrator():
    """manifold/transitions.py passes these by position."""
    names = list(inspect.signature(blackjax().mcmc.nuts.iterative_nuts_proposal).parameters)
    expected = "integrator kinetic_energy uturn_check_fn max_num_expansions divergence_threshold"
    assert names[:5] == expected.split()


def test_meshio_reads_gmsh_s_elements_with_their_groups_and_names():
    from meshio.gmsh import _gmsh41

    names = list(inspect.signature(_gmsh41._read_elements).parameters)
    assert (names[2], names[-1]) == ("physical_tags", "field_data")
