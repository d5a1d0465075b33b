"""What is judged at a few points holds where the posterior lies, or `diagnose` says so."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import init_to_value
from support import assert_mean, draws_of, normal, run, standard_error, start

from numpyro_coarea import CoCoS, ConstraintError, ConstraintWarning, constraint, diagnose
from numpyro_coarea.diagnostics.rechecks import rechecked
from numpyro_coarea.diagnostics.replay import replay
from numpyro_coarea.infer.checks import redundancy
from numpyro_coarea.manifold.probes import Reading
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.table import SiteTable

pytestmark = pytest.mark.filterwarnings("ignore:Dropping the redundant rows")


def kinds(model, **options):
    mcmc = run(model, warmup=200, draws=4000, **options)
    return [finding.kind for finding in diagnose(mcmc, scout=False).findings]


def test_a_derivative_that_is_wrong_in_the_tail():
    def model():
        x = normal("x", 2)
        constraint("c", x[1] + jax.lax.stop_gradient(jnp.maximum(x[0] - 1.5, 0) ** 2) / 8)

    assert "derivative" in kinds(model, init_strategy=init_to_value(values={"x": np.zeros(2)}))


def test_a_row_that_is_implied_with_another_slope_on_each_branch_is_refused():
    def model():
        angle = normal("x", 2, loc=0.8).sum()
        constraint("c", [jnp.sin(angle), jnp.sin(angle) * (2 + jnp.cos(angle))])

    with pytest.raises(ConstraintError, match=r"'c'\[\d\] follows from.*another slope"):
        start(model)


@pytest.mark.slow
def test_or_with_another_slope_in_the_tail():
    def model():
        x = normal("x", 3)
        constraint("c", jnp.array([1, jnp.where(x[2] > 2.3, 9, 2)]) * (x[0] + x[1]))

    assert kinds(model, init_strategy=init_to_value(values={"x": np.zeros(3)})) == ["redundant"]


def a_drought():
    """The store empties only under the posterior."""

    def step(store, rain):
        return (jnp.maximum(store + rain - (store > 0) / 2, 0),) * 2

    rain = normal("rain", 200, loc=2.0)
    numpyro.factor("drought", -5 * jnp.sum((rain[:20] + 12) ** 2))
    stored = jax.lax.scan(step, 150.0, rain)[1]
    constraint("gauge", stored[40::4], obs=1.5 * np.arange(20, 180, 4), noise=0.01)


@pytest.mark.slow
def test_a_loop_that_meets_a_threshold_at_its_start_is_left_whole():
    with pytest.warns(ConstraintWarning, match="meets a threshold exactly"):
        assert type(start(a_drought, proposal="hmc").z) is dict


@pytest.mark.slow
def test_one_that_meets_it_only_at_the_draws():
    kernel = CoCoS(a_drought, init_strategy=init_to_value(values={"rain": np.full(200, 2.0)}))
    prepared = kernel._prepare(kernel._request((), {}))
    rain = np.random.default_rng(0).normal(np.where(np.arange(200) < 20, -11, 2), 1, (1, 20, 200))
    found = rechecked(prepared, replay(prepared, {"rain": rain}))
    assert [finding.kind for finding in found] == ["threshold"]


@pytest.mark.parametrize(
    "jacobians",
    [
        [[[1e13, 1, 0], [1e13, 0, 1]]] * 3,  # the rows differ only where their slopes are small
        [
            [[1, 1, 0], [1e40, 1e40, 0]],
            [[1, 1, 0], [1e40, 1e40, 0]],
            [[1e-30, 0, 0], [1e10, 0, 1e10]],
        ],
    ],
    ids=["a steep latent", "a steep region"],
)
def test_independent_rows_are_not_dropped(jacobians):
    table = SiteTable.of(BoundModel.of(lambda: constraint("c", normal("x", 3)[:2])).first_trace())
    here, *elsewhere = np.array(jacobians, float)
    reading = Reading(*[np.zeros(2)] * 3, here, *[None] * 4)
    assert redundancy.redundant_rows(table, reading, elsewhere, np.zeros(2)) == {}


def darcy(cells, modes, num_heads, num_cores):
    """A field of unknown amplitude and length, in residual form or through a solver."""
    size, rng = (cells - 1) ** 2, np.random.default_rng(0)
    cosines = np.cos(np.pi * np.outer(np.linspace(0, 1, cells + 1), np.arange(modes)))
    waves = np.pi**2 * np.add.outer(*[np.arange(modes) ** 2] * 2)

    def field(z, amplitude, length):
        weights = 1 / (1 + length**2 * waves)
        return 1.5 * amplitude * cosines @ (weights / jnp.linalg.norm(weights) * z) @ cosines.T

    def residual(log_kappa, u):
        kappa, u = jnp.exp(log_kappa), jnp.pad(u.reshape(cells - 1, -1), 1)
        along_x = jnp.diff((kappa[1:] + kappa[:-1]) / 2 * jnp.diff(u, axis=0), axis=0)
        along_y = jnp.diff((kappa[:, 1:] + kappa[:, :-1]) / 2 * jnp.diff(u, axis=1), axis=1)
        return -(along_x[:, 1:-1] + along_y[1:-1]).ravel() * cells**2 - 10

    def matrix(log_kappa):
        return jax.jacfwd(residual, 1)(log_kappa, jnp.zeros(size))

    def solved(log_kappa):
        return jnp.linalg.solve(matrix(log_kappa), np.full(size, 10.0))

    heads, cores = (
        rng.choice(size, num_heads, False),
        rng.choice((cells + 1) ** 2, num_cores, False),
    )
    truth = field(rng.normal(size=(modes, modes)), 1, 0.2)
    readings = solved(truth)[heads] + 1e-3 * rng.normal(size=num_heads)

    def model(is_residual):
        amplitude, length = jnp.exp(normal("scales", 2, loc=np.log([1, 0.2]), scale=0.5))
        log_kappa = field(normal("z", modes, modes), amplitude, length)
        if is_residual:
            u = numpyro.sample("u", dist.ImproperUniform(dist.constraints.real, (), (size,)))
            constraint("pde", residual(log_kappa, u))
            numpyro.factor("jacobian", jnp.linalg.slogdet(matrix(log_kappa))[1])
        else:
            u = solved(log_kappa)
        constraint("heads", u[heads], obs=readings, noise=1e-3)
        constraint("cores", log_kappa.ravel()[cores], obs=truth.ravel()[cores])

    return model


@pytest.mark.slow
@pytest.mark.optimised
def test_darcy_in_residual_form_agrees_with_its_solver_form():
    model = darcy(cells=6, modes=4, num_heads=3, num_cores=2)
    mcmc, solver = run(model, True, warmup=200, draws=1200), run(model, False, proposal="nuts")
    assert (report := diagnose(mcmc, scout=False)).ok, report
    for name in ("scales", "z"):
        exact = draws_of(solver)[name]
        assert_mean(draws_of(mcmc)[name], exact.mean(axis=(0, 1)), error=standard_error(exact))
