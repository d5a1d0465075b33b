"""What is compiled is kept for as long as it is right and of use, and nobody else's is touched."""

import gc
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import chains_of, normal, plane, start, with_bar

from numpyro_coarea import CoCoS, ConstraintError, constraint

KEY = jax.random.key(0)


@pytest.mark.slow
def test_changed_data_wipe_only_the_kernel_s_own_code():
    traces = []
    theirs = jax.jit(lambda x: traces.append(1) or x + 1)
    total, mcmc = np.array(3.0), with_bar(CoCoS(plane), draws=5, warmup=0)
    for value in (3.0, 9.0):
        total[...] = value
        mcmc.run(KEY, total)
        np.testing.assert_allclose(mcmc.get_samples()["x"].sum(axis=1), value)
        theirs(1.0)
    assert len(traces) == 1


@pytest.mark.slow
def test_a_new_object_for_each_data_set_leaves_no_code_behind():
    counts = []
    for total in range(5):
        chains_of(CoCoS(plane, proposal="random_walk"), draws=2, warmup=0).run(KEY, total + 0.5)
        gc.collect()  # garbage that awaits the collector is not left behind
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[4] <= counts[2]


def paired(partners):
    x = normal("x", 120)
    constraint("c", x[:60] + x[60:][partners], obs=1)


@pytest.mark.slow
def test_a_pattern_is_not_reused_for_other_indices():
    mcmc = with_bar(CoCoS(paired, proposal="hmc"), draws=50, warmup=20, jit_model_args=True)
    for partners in (np.arange(60), np.arange(60) // 2):
        mcmc.run(KEY, partners)
        x = mcmc.get_samples()["x"]
        np.testing.assert_allclose(x[:, :60] + x[:, 60 + partners], 1, atol=1e-8)
        assert mcmc.get_extra_fields()["accept_prob"].mean() > 0.5


@pytest.mark.slow
def test_a_state_is_not_carried_to_another_pattern():
    kernel = CoCoS(paired)
    state = kernel.init(KEY, 10, None, (np.arange(60),), {})
    with pytest.raises(ConstraintError, match=r"rows on other latents.*post_warmup_state"):
        kernel.sample(state, (np.arange(60) // 2,), {})


@pytest.mark.slow
def test_no_check_raises_inside_a_pure_callback():
    program = str(jax.make_jaxpr(lambda total: start(plane, total).z)(3.0))
    assert "io_callback" in program
    assert "pure_callback" not in program


@pytest.mark.slow
def test_no_import_starts_the_backend():
    packages = ", ".join(f"numpyro_coarea.{n}" for n in ("flows", "baselines", "problems", "pde"))
    script = f"import jax, numpyro, {packages}; numpyro.set_host_device_count(3)\n"
    subprocess.run([sys.executable, "-c", script + "assert jax.device_count() == 3"], check=True)
