"""Each of NumPyro's handlers around a constraint does what it should, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import stats
from support import assert_mean, normal, sample

from numpyro_coarea import CoCoSMC, ConstraintError, ManifoldConstraint, constraint
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import trace_program
from numpyro_coarea.model.table import SiteTable

HIDE_THIRD = np.array([True, True, False, True])
READINGS = np.array([2.0, 2, 9, 2])


def posterior_mean(model):
    """Of x, in a linear-Gaussian model as CoCoS reads it: the least potential on the surface."""
    bound = BoundModel.of(model).as_sampled()
    table = SiteTable.of(bound.first_trace())
    functions = trace_program(bound, table).functions

    def lagrangian(point):
        x, eta, pull = jnp.split(point, np.cumsum([table.num_latents, table.num_lifted]))
        residual, noise = functions["rows_fn"](x)
        residual += jnp.pad(noise * eta, (table.num_hard, 0))
        return functions["potential_fn"](x, eta)[0] + pull @ residual

    zero = np.zeros(table.num_latents + table.num_lifted + table.num_rows)
    hessian, slope = jax.jit(lambda z: (jax.hessian(lagrangian)(z), jax.grad(lagrangian)(z)))(zero)
    assert np.linalg.eigvalsh(hessian[: table.num_latents, : table.num_latents]).min() > 0
    sites = table.unflatten(-np.linalg.lstsq(hessian, slope)[0][: table.num_latents])
    return next(value for name, value in sites.items() if name.endswith("x"))


def two_sites(obs=None, noise=None):
    """With 3 on the site "c" the mean is (1, 1, 2), and with noise √1.5 half of that."""

    def model():
        x = normal("x", 3)
        constraint("balance", x[0] - x[1])
        constraint("c", x[0] + x[2], obs=obs, noise=noise)

    return model


def recorded():
    x = normal("x", 3)
    constraint("balance", x[0] - x[1])
    numpyro.deterministic("c", x[0] + x[2])


def with_data(model=recorded, value=3.0, name="c", **options):
    return ManifoldConstraint(model, {name: value}, **options)


def readings(mask, kind, obs=READINGS):
    def model():
        x = normal("x", 4)
        with handlers.mask(mask=mask):
            if kind == "recorded":
                numpyro.deterministic("y", x)
            elif kind == "lifted":
                numpyro.sample("y", dist.Normal(x), obs=obs)
            else:
                constraint("y", x, obs=obs, noise=1.0 if kind == "noisy" else None)

    if kind == "recorded":
        return with_data(model, obs, "y", noise=1.0)
    return ManifoldConstraint(model, lift="y") if kind == "lifted" else model


def in_scan(site, mask=HIDE_THIRD):
    def model():
        def step(_, inputs):
            with handlers.mask(mask=inputs[1]):
                site("y", inputs[0])
            return None, None

        scan(step, None, (normal("x", 4), mask))

    return model


def in_cond():
    def branch(x):
        with handlers.mask(mask=HIDE_THIRD):
            numpyro.deterministic("y", x)

    cond(True, branch, branch, normal("x", 4))


def in_plate(size, dim=-2, **options):
    def model():
        x = normal("x", 4)
        with numpyro.plate("copies", size, dim=dim):
            constraint("y", x, READINGS, **options)

    return model


def with_param():
    x = jnp.stack([numpyro.param("x", 0.0), normal("y")])
    constraint("c", x.sum(), obs=4)


def masked_simulation():
    x = normal("x", 2)
    constraint("c", x.sum(), obs=4)
    with handlers.mask(mask=np.array([True, False])):
        constraint("future", x, obs=None, noise=0.1)


def moving_mask(effect):
    def model():
        x = normal("x", 3)
        with handlers.mask(mask=effect(x)[:2] > 0):
            constraint("c", x[:2], obs=1.0)
        constraint("d", x[2])

    return model


def printed(x):
    jax.debug.callback(id, x)
    return x


def through_a_reference(x):
    cell = jax.new_ref(jnp.zeros(3))
    cell[...] = x
    return cell[...]


def printing_beside_a_mask(name, value):
    constraint(name, printed(value), obs=2.0, noise=1.0)


def unobserved(name, value):
    constraint(name, value, obs=None)


def replicated(noise):
    def site(name, value):
        with numpyro.plate("replicates", 2):
            constraint(name, value, obs=None, noise=noise)

    return in_scan(site, np.ones(4, bool))


def placeholder():
    x = normal("x")
    with numpyro.plate("n", 4), handlers.mask(mask=HIDE_THIRD):
        constraint("y", x, obs=0.0, noise=1.0)


def beside_a_balance(model):
    return lambda: (model(), constraint("balance", normal("z", 2).sum()))


FULL, HALF, NONE, NOISE = [1, 1, 2], [0.5, 0.5, 1], [0, 0, 0], 1.5**0.5
C3, MASKED = {"c": 3}, [1, 1, 0, 1]
HONOURED = {
    "condition, no data": (handlers.condition(two_sites(), C3), FULL),
    "condition, noisy": (handlers.condition(two_sites(noise=NOISE), C3), HALF),
    "condition, other data": (handlers.condition(two_sites(7.0), C3), FULL),
    "condition_fn": (
        handlers.condition(two_sites(), condition_fn=lambda s: C3.get(s["name"])),
        FULL,
    ),
    "condition, list": (
        handlers.condition(readings(HIDE_THIRD, "hard", None), {"y": [1, 1, 9, 1]}),
        MASKED,
    ),
    "condition, Series": (
        handlers.condition(readings(True, "noisy"), {"y": pd.Series([2, 2, 0, 2])}),
        MASKED,
    ),
    "condition, scope": (handlers.condition(handlers.scope(two_sites(), "a"), {"a/c": 3}), FULL),
    "condition, scan": (handlers.condition(in_scan(unobserved), {"y": jnp.ones(4)}), MASKED),
    "condition, replicates": (handlers.condition(replicated(1.0), {"y": jnp.ones((4, 2))}), 2 / 3),
    "condition, hard replicates": (
        handlers.condition(replicated(None), {"y": jnp.ones((4, 2))}),
        1,
    ),
    "mask on a placeholder": (with_data(placeholder, READINGS, "y"), 1.5),
    "condition, blocked": (handlers.condition(handlers.block(two_sites(), hide=["c"]), C3), NONE),
    "condition outside": (handlers.condition(with_data(value=7.0), C3), FULL),
    "condition inside": (with_data(handlers.condition(two_sites(), {"c": 7})), FULL),
    "substitute data": (handlers.substitute(two_sites(7.0), C3), FULL),
    "substitute outside": (handlers.substitute(with_data(value=7.0), C3), FULL),
    "block": (handlers.block(two_sites(3.0), hide=["c"]), NONE),
    "block by name": (handlers.block(with_data(), lambda site: site["name"] == "other"), FULL),
    "block outside": (handlers.block(with_data(), hide=["c"]), NONE),
    "scope": (with_data(handlers.scope(recorded, "a"), name="a/c"), FULL),
    "seed": (handlers.seed(with_data(noise=NOISE), 1), HALF),
    "trace": (handlers.trace(with_data()), FULL),
    "infer_config": (handlers.infer_config(two_sites(3.0), lambda site: {"note": 1}), FULL),
    "scale of one": (handlers.scale(two_sites(3.0), 1.0), FULL),
    "lift": (handlers.lift(with_param, dist.Normal()), 2),
    "do upstream": (
        handlers.do(with_data(handlers.lift(with_param, dist.Normal()), 4.0), {"y": 1.0}),
        3,
    ),
    "mask": (readings(HIDE_THIRD, "noisy"), MASKED),
    "mask as a row": (readings(HIDE_THIRD[None], "noisy"), MASKED),
    "mask, recorded": (readings(HIDE_THIRD, "recorded"), MASKED),
    "mask, lifted": (readings(HIDE_THIRD, "lifted"), MASKED),
    "mask, scan": (with_data(in_scan(numpyro.deterministic), READINGS, "y", noise=1.0), MASKED),
    "mask, scoped scan": (
        with_data(handlers.scope(in_scan(numpyro.deterministic), "a"), READINGS / 2, "a/y"),
        MASKED,
    ),
    "mask, cond": (with_data(in_cond, READINGS, "y", noise=1.0), MASKED),
    "mask beside a print": (in_scan(printing_beside_a_mask), MASKED),
    "mask on a simulation": (masked_simulation, [2, 2]),
    "plate of one": (in_plate(1, noise=1.0), READINGS / 2),
}
if hasattr(handlers, "uncondition"):  # an older NumPyro has none
    HONOURED |= {
        "uncondition": (
            handlers.condition(handlers.uncondition(two_sites(3.0)), {"balance": 0.0}),
            NONE,
        ),
        "uncondition, noisy": (
            with_data(handlers.uncondition(two_sites(3.0, 0.1)), 0.0, "balance"),
            NONE,
        ),
        "uncondition outside": (with_data(handlers.uncondition(with_data()), 0.0, "balance"), NONE),
    }
REFUSED = {
    **{
        f"column mask, {kind}": (
            readings(HIDE_THIRD[:, None], kind),
            r"'y'.*mask has shape \(4, [14]\)",
        )
        for kind in ("hard", "noisy", "recorded", "lifted")
    },
    "short mask": (readings(HIDE_THIRD[:3], "noisy"), r"'y'.*mask has shape \(3,\)"),
    "plate of another size": (in_plate(3, dim=-1), "'y'.*plate 'copies'"),
    "plate that repeats": (in_plate(3, noise=1.0), "'y'.*count several times"),
    "column of data": (
        handlers.condition(readings(True, "noisy"), {"y": READINGS[:, None]}),
        "'y'.*ravel",
    ),
    "substitute": (handlers.substitute(two_sites(), C3), "'c'.*substitute.*condition"),
    "substitute, noisy": (
        handlers.substitute(two_sites(noise=1.0), C3),
        "'c'.*substitute.*condition",
    ),
    "substitute, scan": (
        handlers.substitute(beside_a_balance(in_scan(unobserved)), {"y": jnp.ones(4)}),
        "'y'.*substitute",
    ),
    "do": (handlers.do(two_sites(3.0), C3), "'c'.*handlers.do"),
    "do, no data": (handlers.do(two_sites(), C3), "'c'.*handlers.do"),
    "do outside": (handlers.do(with_data(), C3), "'c'.*handlers.do"),
    "reparam": (
        handlers.reparam(two_sites(3.0, 1.0), {"c": LocScaleReparam(0)}),
        "'c'.*handlers.reparam",
    ),
    "reparam outside": (
        handlers.reparam(with_data(), {"c": LocScaleReparam(0)}),
        "'c'.*handlers.reparam",
    ),
    "scale outside": (handlers.scale(with_data(), 2.0), "is scaled"),
    "moving mask, print": (moving_mask(printed), "a mask depends on a latent"),
    "moving mask, reference": (moving_mask(through_a_reference), "a mask depends on a latent"),
}


@pytest.mark.parametrize("case", HONOURED)
def test_honoured(case):
    model, mean = HONOURED[case]
    np.testing.assert_allclose(posterior_mean(model), mean, atol=1e-9)


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    model, message = REFUSED[case]
    with pytest.raises(ConstraintError, match=message):
        posterior_mean(model)


@pytest.mark.parametrize("noise", [None, 0.1])
def test_data_shorter_than_a_scan_leave_the_rest_to_forecast(noise):
    model = in_scan(lambda name, value: constraint(name, value, obs=None, noise=noise))
    trace = BoundModel.of(handlers.condition(model, {"y": jnp.ones(2)})).trace()
    np.testing.assert_allclose(trace["y"]["value"], [1, 1, *trace["x"]["value"][2:]], atol=0.5)


def test_a_column_mask_is_refused_for_other_samplers_too():
    with pytest.raises(ConstraintError, match=r"'y'.*mask has shape"):
        log_density(readings(HIDE_THIRD[:, None], "noisy"), (), {}, {"x": jnp.zeros(4)})


@pytest.mark.parametrize("model", [two_sites(3.0), with_data()], ids=["site", "handler"])
def test_prior_draws_show_how_they_break_a_hard_site(model):
    draws = Predictive(model, num_samples=5)(jax.random.key(0))
    np.testing.assert_allclose(draws["balance"], draws["x"][:, 0] - draws["x"][:, 1])
    np.testing.assert_allclose(draws["c"], draws["x"][:, 0] + draws["x"][:, 2])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["condition, no data", "mask, scan", "uncondition outside"])
def test_the_chain_agrees(case):
    model, mean = HONOURED[case]
    assert_mean(sample(model)["x"], mean)


@pytest.mark.slow
def test_particles_come_from_the_prior_whatever_seeds_or_substitutes_it():
    model = handlers.substitute(two_sites(3.0), {"x": np.ones(3)})
    smc = CoCoSMC(handlers.seed(model, 0), num_particles=2000, progress_bar=False)
    smc.run(jax.random.key(0))
    exact = stats.multivariate_normal(cov=[[2, 1], [1, 2]]).logpdf([0, 3])
    assert smc.log_evidence == pytest.approx(exact, abs=4 * smc.log_evidence_se)
    assert smc.log_evidence_se < 0.2
