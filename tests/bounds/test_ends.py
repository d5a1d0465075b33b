"""Bounds as people write them: equal, far off, met by a constant, or missing."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    chains_of,
    draws_of,
    normal,
    run,
    slow_but,
    start,
)

from numpyro_coarea import (
    CoCoS,
    CoCoSMC,
    ConstraintError,
    ConstraintWarning,
    constraint,
    diagnose,
    inequality,
)
from numpyro_coarea.diagnostics import evidence
from numpyro_coarea.infer.prepare.unbounded import unconfined
from numpyro_coarea.model.bound import BoundModel

UNIFORM = stats.uniform(0, 10)
SHARE = stats.beta(1, 2)  # one of three that add up to one


def assert_evidence(model, expected, mcmc=None):
    smc = CoCoSMC(model, num_particles=2000, progress_bar=False)
    smc.run(jax.random.key(0))
    for found in map(evidence, filter(None, [smc, mcmc])):
        assert found.standard_error < 0.1
        assert found.log_evidence == pytest.approx(expected, abs=4 * found.standard_error + 1e-3)


def fixed_flux(upper=(10.0, 10.0, 0.0)):
    v = numpyro.sample("v", dist.Uniform(0, jnp.asarray(upper)))
    constraint("balance", v[0] - v[1] - v[2])


@pytest.mark.parametrize(
    ("is_double", "is_validated"), slow_but([0], [(True, True), (False, True), (True, False)])
)
def test_a_prior_with_equal_ends_is_a_fixed_value(is_double, is_validated):
    with jax.enable_x64(is_double), numpyro.validation_enabled(is_validated):
        report = diagnose(mcmc := run(fixed_flux))
    assert report.ok, report
    assert report.pinned == ("'v'[2]",)
    v = draws_of(mcmc)["v"]
    assert not v[..., 2].any()
    assert_moments(v[..., :2], UNIFORM.mean(), UNIFORM.std())


@pytest.mark.slow
def test_a_fixed_value_adds_nothing_to_the_evidence_of_a_curved_row():
    def model():
        lower, upper = np.array([1, 8.39]), np.array([2, 8.39])
        v = numpyro.sample("v", dist.Uniform(lower, upper).to_event(1))
        constraint("c", v[0] * numpyro.sample("y", dist.Uniform(0, 10)), obs=v[1])

    v = draws_of(mcmc := run(model))["v"]
    assert np.all(v[..., 1] == 8.39)
    assert_mean(v[..., 0], 1 / np.log(2), unlike=1.5)
    assert_evidence(model, np.log(np.log(2) / 10), mcmc)


@pytest.mark.slow
def test_a_fixed_entry_says_nothing_of_a_parameter_that_it_shares():
    def model():
        low, high = np.array([-50.0, 3.0]), np.array([50.0, 3.0])
        v = numpyro.sample("v", dist.TruncatedNormal(normal("mean"), low=low, high=high))
        constraint("c", v.sum(), obs=4.0)

    assert_moments(draws_of(run(model, proposal="nuts"))["mean"], 0.5, 0.5**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("bend", [lambda x: x, jnp.sinh])
def test_an_entry_of_an_inequality_with_equal_ends_is_an_equation(bend):
    def model():
        x = normal("x", 3)
        inequality("g", bend(jnp.stack([x[0] + x[1], x[2]])), [bend(1.0), 0], [bend(1.0), np.inf])

    x = draws_of(mcmc := run(model))["x"]
    assert_moments(x, [0.5, 0.5, stats.halfnorm.mean()], [0.5**0.5] * 2 + [stats.halfnorm.std()])
    assert_evidence(model, np.log(stats.norm.pdf(1, 0, 2**0.5) / 2 / jax.grad(bend)(1.0)), mcmc)


@pytest.mark.slow
def test_under_jit_equal_ends_are_fixed_unless_they_are_traced():
    def draws(model, *args):
        mcmc = chains_of(CoCoS(model), draws=3000)
        mcmc.run(jax.random.key(0), *args)
        return mcmc.get_samples(group_by_chain=True)["v"]

    def shifted(gap):
        v = numpyro.sample("v", dist.Uniform(0, jnp.array([10.0, 10.0, 0.0])))
        constraint("balance", v[0] - v[1] - v[2], obs=gap)

    v = np.asarray(jax.jit(draws, static_argnums=0)(shifted, 2.0))
    assert not v[..., 2].any()
    assert_mean(v[..., :2], [6, 4])
    with pytest.raises(Exception, match=r"'v'\[2\] has equal bounds.*outer `jit`"):
        jax.block_until_ready(jax.jit(draws, static_argnums=0)(fixed_flux, jnp.array([9.0, 9, 0])))


def shares(lower, upper, far):
    x = numpyro.sample("x", dist.Uniform(lower, upper).expand([3]))
    constraint("whole", x.sum(), obs=1.0)
    inequality("positive", -x, far, 0)


@pytest.mark.parametrize(
    ("ends", "is_double"),
    slow_but(
        [0],
        [
            ((-1e20, 1e20, -1e20), True),
            ((0, 1e30, None), True),
            ((-1e30, 2, -1e30), False),
        ],
    ),
)
def test_far_ends_are_no_obstacle(ends, is_double):
    with jax.enable_x64(is_double):
        report = diagnose(mcmc := run(lambda: shares(*ends)))
    assert report.ok, report
    assert report.moves.local == "billiard"
    assert_moments(draws_of(mcmc)["x"], SHARE.mean(), SHARE.std())


@pytest.mark.slow
def test_infinite_ends_among_far_fixed_and_pinned_ones():
    lower = np.array([0, -np.inf, 0, -np.inf, -1e30, 0, -1e20])
    upper = np.array([10, np.inf, 0, 0, 1e30, np.inf, np.inf])

    def model():
        v = numpyro.sample("v", dist.Uniform(lower, upper).to_event(1))
        constraint("c", [v[0] - v[1] - v[2], v[3] + v[1], v[4] - v[0], v[5], v[6] - v[0]])

    with pytest.warns(ConstraintWarning, match=r"'v'\[5\]|redundant"):
        report = diagnose(mcmc := run(model))
    assert report.ok, report
    v = draws_of(mcmc)["v"]
    assert not v[..., [2, 5]].any()
    assert_moments(v[..., [0, 1, 3, 4, 6]] * [1, 1, -1, 1, 1], UNIFORM.mean(), UNIFORM.std())


@pytest.mark.slow
@pytest.mark.parametrize("is_improper", [False, True])
def test_an_infinite_end_is_none(is_improper):
    def model():
        prior = dist.Uniform(np.array([1, 0]), np.array([2, np.inf]))
        prior = dist.ImproperUniform(prior.support, (), (2,)) if is_improper else prior
        constraint("c", numpyro.sample("v", prior).prod(), obs=3.0)

    mcmc = run(model, proposal="nuts")
    assert_mean(draws_of(mcmc)["v"][..., 0], 1 / np.log(2), unlike=1.5)
    for weigh in (lambda: evidence(mcmc), lambda: CoCoSMC(model).run(jax.random.key(0))):
        with pytest.raises(ConstraintError, match="'v' is improper"):
            weigh()


def test_but_not_beside_a_width_that_is_latent():
    def model():
        upper = jnp.stack([jnp.exp(normal("a")), np.inf])
        constraint("c", numpyro.sample("v", dist.Uniform(0, upper)).sum(), obs=1.0)

    with pytest.raises(ConstraintError, match="The prior of 'v' has an infinite end"):
        start(model)


@pytest.mark.slow
def test_far_ends_still_count_in_the_evidence():
    model = lambda: shares(-1e20, 1e20, None)  # noqa: E731
    assert_evidence(model, np.log(0.5) - 3 * np.log(2e20), run(model))


@pytest.mark.slow
def test_a_far_end_of_a_latent_that_follows_from_an_unbounded_one():
    def model():
        x = numpyro.sample("x", dist.Uniform(-1e20, 1e20))
        constraint("c", x - numpyro.sample("z", dist.Gamma(3.0).expand([2])).sum())

    assert_moments(draws_of(run(model))["x"], 6, 6**0.5)


@pytest.mark.slow
def test_a_far_end_of_latents_that_a_reading_confines():
    def model():
        x = numpyro.sample("x", dist.Uniform(-1e20, 1e20).expand([2]))
        constraint("same", x[0] - x[1])
        constraint("read", x[0], obs=3.0, noise=0.1)

    assert_moments(draws_of(run(model))["x"], 3, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("lower", [0, -1e22])
def test_a_wide_prior_that_the_rows_do_not_narrow_is_kept(lower):
    def model():
        v = numpyro.sample("v", dist.Uniform(lower, 1e22).expand([2]))
        constraint("c", v[0] - v[1])

    exact = stats.uniform(lower / 1e22, 1 - lower / 1e22)
    assert_moments(draws_of(run(model))["v"] / 1e22, exact.mean(), exact.std())


@pytest.mark.parametrize("bend", slow_but([0], [lambda x: x, jnp.sinh]))
def test_a_constant_entry_on_its_bound_leaves_the_evidence_finite(bend):
    def model():
        inequality("walk", bend(jnp.cumsum(jnp.append(0, normal("x", 2)))), lower=0)

    assert_evidence(model, np.log(3 / 8), run(model, draws=1000))


@pytest.mark.slow
def test_an_entry_that_only_seems_constant_is_still_bounded():
    def model():
        x = normal("x")
        inequality("excess", jnp.maximum(x - 6, 0), upper=0)
        numpyro.sample("y", dist.Normal(x), obs=12.0)

    exact = stats.truncnorm(-np.inf, 0, 6, 0.5**0.5)
    assert_moments(draws_of(run(model))["x"], exact.mean(), exact.std())


def flat(name, size, support=dist.constraints.positive):
    return numpyro.sample(name, dist.ImproperUniform(support, (), (size,)))


def cycle():
    f = flat("f", 4)
    constraint("c", jnp.stack([f[0] - f[1], f[2] + f[3] - 1]))


def cycle_without_ends():
    f = numpyro.sample("f", dist.Uniform(0, np.array([np.inf, np.inf, 1])))
    constraint("c", f[0] - f[1] + f[2])


def beside_a_curve():
    with handlers.mask(mask=np.array([True, False, False])):
        f = numpyro.sample("f", dist.Normal().expand([3]))
    constraint("c", f[0] * jnp.exp(f[1]) + f[1], obs=1.0)


def contrasts_alone():
    f = flat("f", 3, dist.constraints.real)
    constraint("c", f[0] - f[1] + jnp.sin(normal("z")))
    numpyro.sample("y", dist.Normal(jnp.array([[1, -1, 0], [0, 0, 1]]) @ f), obs=np.ones(2))


def ordered():
    f = flat("f", 3, dist.constraints.ordered_vector)
    constraint("c", f[0] + f[1])
    inequality("cap", f[1], upper=1)


def unread_rate():
    f = flat("f", 3)
    constraint("c", f[0] * f[1], obs=1.0)
    numpyro.sample("counts", dist.Poisson(f[:2]), obs=np.array([1, 2]))


def unread_child():
    y = numpyro.sample("y", dist.Normal(flat("f", 2, dist.constraints.real)))
    constraint("c", y[0] - normal("x"))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (ordered, r"'f'\[2\]"),
        (unread_rate, r"'f'\[2\]"),
        (unread_child, r"'f'\[1\]"),
        (cycle, r"'f'\[0\], 'f'\[1\]"),
        (cycle_without_ends, r"'f'\[0\], 'f'\[1\]"),
        (beside_a_curve, r"'f'\[2\]"),
        (contrasts_alone, r"'f'\[0\], 'f'\[1\]"),
    ],
)
def test_flat_latents_that_nothing_confines_are_named(model, names):
    with pytest.raises(ConstraintError, match=f"improper: {names} can grow.*unbounded"):
        start(model)


class Hidden(dist.Distribution):
    """Its parameter is no leaf of it."""

    support = dist.constraints.real

    def __init__(self, centre):
        self.centre = centre
        super().__init__()

    def log_prob(self, value):
        return -((value - self.centre) ** 2)


@pytest.mark.parametrize(
    "confine",
    [
        lambda f: numpyro.sample("y", dist.Normal(f[0] + f[1]), obs=1.0),
        lambda f: numpyro.sample("y", dist.Poisson(f[0]), obs=3),
        lambda f: numpyro.sample("y", Hidden(f[0]), obs=3.0),
        lambda f: inequality("cap", numpyro.sample("z", dist.Normal(f[0])), upper=1),
        lambda f: numpyro.factor("decay", -f[1]),
        lambda f: numpyro.factor("wall", jnp.where(f[0] > 50, -jnp.inf, 0)),
        lambda f: inequality("cap", f[0], upper=normal("z") ** 2),
        lambda f: inequality("ball", f[0] ** 2, upper=4),
        lambda f: constraint("curve", f[0] ** 3 + f[1] - normal("z")),
    ],
)
def test_a_flat_latent_that_anything_confines_is_not_refused(confine):
    def model():
        f = flat("f", 2)
        constraint("c", f[0] - f[1])
        confine(f)

    bound = BoundModel.of(model)
    trace = bound.first_trace()
    is_flat = {name: np.full(np.shape(trace[name]["value"]), name == "f") for name in trace}
    assert not unconfined(bound, trace, {n: is_flat[n] for n in ("f", "z") if n in trace})
