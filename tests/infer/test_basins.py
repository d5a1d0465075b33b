"""Starts follow mass and not density, and a run that misses a branch or freezes says so."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import assert_mean, draws_of, each_seed, normal, run, slow_but

from numpyro_coarea import CoCoS, CoCoSMC, constraint, diagnose


def kinds(mcmc):
    return [finding.kind for finding in diagnose(mcmc).findings]


def two_scales(size):
    """P(x > 0) is 0.95, though the density peaks far higher at x = −1."""
    x = normal("x", loc=np.log(19) / 2)
    normal("z", size, scale=jnp.exp(x / 2))
    constraint("c", x**2, obs=1)


@pytest.mark.parametrize("size", slow_but([0], [8, 300]))
def test_chains_start_in_proportion_to_mass(size):
    state = CoCoS(two_scales).init(jax.random.split(jax.random.key(0), 400), 10, None, (size,), {})
    assert np.mean(state.z["x"] > 0) == pytest.approx(0.95, abs=4 * (0.95 * 0.05 / 400) ** 0.5)


def kinks():
    curve = jnp.interp(normal("x"), np.array([-1, 0, 0.5, 2]), np.array([1, 0, 0.6, -0.5]))
    constraint("c", normal("y") - curve)


def angle():
    constraint("c", jnp.sin(numpyro.sample("a", dist.VonMises(np.pi - 0.2, 4))) + normal("b"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Continuous inference poorly handles circular")
@pytest.mark.parametrize(
    ("model", "statistic", "exact"),
    [
        (lambda: two_scales(8), lambda draws: draws["x"] > 0, 0.95),
        (lambda: two_scales(300), lambda draws: draws["x"] > 0, 0.95),
        (kinks, lambda draws: draws["x"], 0.118),
        (angle, lambda draws: np.sin(draws["a"]), 0.150),
    ],
    ids=["scales", "many scales", "kinks", "angle"],
)
def test_local_moves_are_right_or_flagged(model, statistic, exact):
    for mcmc in each_seed(model, seeds=6, warmup=300, proposal="nuts"):
        if found := diagnose(mcmc).findings:  # a chain that has crossed once shows it in R-hat
            assert any(each.kind == "kink" or "modes" in each.next_step for each in found)
        else:
            assert_mean(statistic(draws_of(mcmc)), exact)


def hyperbola():
    constraint("c", normal("x", loc=0.5) ** 2 - normal("y") ** 2, obs=1)


def parallel_sheets():
    """At its roots, ½ + 2πk and π − ½ + 2πk, the slopes are equal in size."""
    normal("z", 2)
    constraint("c", jnp.sin(normal("x", loc=1, scale=3)), obs=np.sin(0.5))


ROOTS = np.add.outer([0.5, np.pi - 0.5], 2 * np.pi * np.arange(-4, 5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Continuous inference poorly handles circular")
@pytest.mark.parametrize(
    ("model", "statistic", "exact"),
    [
        (lambda: two_scales(8), lambda draws: draws["x"] > 0, 0.95),
        (kinks, lambda draws: np.dstack([draws["x"], draws["x"] ** 2]), [0.118, 0.911]),
        (angle, lambda draws: np.sin(draws["a"]), 0.150),
        (hyperbola, lambda draws: draws["x"] > 0, 0.7620),
        (
            parallel_sheets,
            lambda draws: np.abs(draws["x"] - 0.5) < 0.1,
            stats.norm.pdf(0.5, 1, 3) / stats.norm.pdf(ROOTS, 1, 3).sum(),
        ),
    ],
    ids=["scales", "kinks", "angle", "hyperbola", "parallel"],
)
def test_one_default_chain_weighs_the_branches(model, statistic, exact):
    values = []
    for mcmc in each_seed(model, seeds=12, warmup=300):
        values.append(statistic(draws_of(mcmc)))
        assert_mean(values[-1], exact)
    assert_mean(np.concatenate(values), exact, error=0.0005)
    assert diagnose(mcmc).ok


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A CoCoS chain has not moved")  # which the report must explain
@pytest.mark.optimised
def test_ties_among_sorted_values_are_named():
    def model():
        x = normal("x", 21, loc=normal("mu", scale=2), scale=jnp.exp(normal("s", scale=0.5)))
        constraint("c", jnp.sort(x)[np.array([5, 10, 15])], obs=[0.2, 1.0, 2.1])

    for mcmc in each_seed(model, seeds=5):
        if (report := diagnose(mcmc)).ok:
            assert_mean(draws_of(mcmc)["mu"], 1.076)
        else:
            assert "tie in sort" in str(report).replace("\n  ", " ")
            assert "ordered support" in str(report).replace("\n  ", " ")


@pytest.mark.slow
def test_branches_are_named_before_the_noise_is_blamed():
    def model():
        t = np.linspace(0, 1, 30)
        constraint("y", jnp.sin(normal("w", loc=10, scale=5) * t), obs=np.sin(15 * t), noise=0.01)

    chosen = {"w": np.array([15.0, 7.0])}
    assert (
        kinds(run(model, chains=2, draws=500, init_params=chosen, proposal="nuts"))[0] == "branches"
    )
    report = diagnose(
        run(model, draws=500, init_params={"w": np.array(7.0)}, proposal="nuts"), scout=False
    )
    assert report.findings[0].next_step.startswith("Rule out other modes")


@pytest.mark.slow
def test_missed_modes_are_sought_with_a_solver_that_cannot_be_batched():
    @jax.custom_jvp
    def square(x):
        return jax.pure_callback(np.square, x, x)

    square.defjvps(lambda tangent, _, x: 2 * x * tangent)

    def model():
        x = normal("x", 3)
        constraint("c", [square(x[0]), square(x[1])], obs=9)

    assert kinds(run(model, draws=400, warmup=100, proposal="nuts")) == ["branches"]
    assert_mean(draws_of(run(model, draws=400, warmup=100))["x"], 0)


def gaussian_process(jitter):
    t = np.r_[np.linspace(0, 1, 15), np.linspace(0.01, 0.99, 25)]
    kernel = jnp.exp(-((t[:, None] - t) ** 2) / (2 * jnp.exp(2 * normal("l", loc=-1.5, scale=0.7))))
    f = jnp.exp(normal("a")) * jnp.linalg.cholesky(kernel + jitter * np.eye(40)) @ normal("z", 40)
    constraint("f", f[:15], obs=np.sin(6 * t[:15]) + np.sin(17 * t[:15]) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("jitter", "exact"), [(1e-8, -1.720), (1e-6, -1.811)])
@pytest.mark.optimised
def test_a_noise_free_gaussian_process(jitter, exact):
    for mcmc in each_seed(gaussian_process, jitter, draws=600, warmup=300):
        assert_mean(draws_of(mcmc)["l"], exact, error=0.0005)
    assert diagnose(mcmc).ok


@pytest.mark.slow
@pytest.mark.optimised
def test_particles_wait_for_a_small_branch_whose_weight_is_still_growing():
    """Two close roots hold 62% of the mass, but under 10% until the noise can tell them apart."""
    polynomial = np.polynomial.Polynomial.fromroots([-1, 3.49, 3.51])
    roots = polynomial.roots()
    masses = stats.norm.pdf(roots) / np.abs(polynomial.deriv()(roots))

    def model():
        x = normal("x")
        constraint("c", (x + 1) * (x - 3.49) * (x - 3.51))

    smc = CoCoSMC(model, num_particles=100_000, progress_bar=False)
    smc.run(jax.random.key(0))
    assert smc.log_evidence_se < 0.1
    assert smc.log_evidence == pytest.approx(np.log(masses.sum()), abs=4 * smc.log_evidence_se)
    share = np.mean(smc.get_samples()["x"] > 0)
    assert share == pytest.approx(1 - masses[0] / masses.sum(), abs=4 * smc.log_evidence_se)
