"""What cannot be sampled ends in a message with the site, the cause and a next step."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SA, SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal
from support import curve, normal, plane, slow_but, start

from numpyro_coarea import CoCoS, ConstraintError, ManifoldConstraint, constraint
from numpyro_coarea.manifold.probes import generic_direction


def rows(fn, obs=0.0, size=3, noise=None):
    return lambda: constraint("c", fn(normal("x", size)), obs=obs, noise=noise)


def out_of_reach(shape=jnp.square):
    p = shape(numpyro.sample("p", dist.Uniform().expand([3])))
    constraint("c", jnp.array([p[0] - p[1], p.sum()]), obs=[0, 3.5])


def simplex_sum():
    p = numpyro.sample("p", dist.Dirichlet(jnp.ones(4)))
    constraint("c", p.sum(), obs=1)


def dice():
    throws = numpyro.sample("dice", dist.Categorical(np.ones(6) / 6).expand([2])) + 1
    constraint("c", throws.sum(), obs=4)


def subsampled():
    x = normal("x", 10)
    with numpyro.plate("rows", 10, subsample_size=3) as index:
        constraint("c", x[index])


def moving_mask():
    x = normal("x", 3)
    with handlers.mask(mask=x[:2] > 0):
        constraint("c", x[:2], noise=0.1)


def column_in_a_plate():
    x = normal("x", 5)
    with numpyro.plate("rows", 3):
        constraint("c", x[:3, None], obs=np.ones((3, 1)), noise=0.1)


def imputed():
    with numpyro.plate("rows", 2):
        numpyro.sample("y", dist.Normal(normal("x")), obs=np.ones(2), obs_mask=np.eye(2)[0] > 0)


@jax.custom_jvp
def wrongly_differentiated(x):
    return jnp.sinh(x).sum()


wrongly_differentiated.defjvps(lambda tangent, _, x: 1.1 * jnp.cosh(x) @ tangent)


def bare_callback(x):
    return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x)


GROWTH = diffrax.ODETerm(lambda t, y, _: y)


def always_throws(x):
    return diffrax.diffeqsolve(GROWTH, diffrax.Euler(), 0, 1, 0.01, x.sum(), max_steps=2).ys[0]


REFUSALS = {
    "infeasible": (out_of_reach, r"'c'.*no feasible point.*residual is -0.5.*'c'\[1\].*noise"),
    "infeasible and linear": (
        lambda: out_of_reach(lambda p: p),
        r"there is none.*the rows .*'c'\[1\]; the upper bounds of 'p'.*noise",
    ),
    "contradictory": (
        rows(lambda x: jnp.array([x[0] + x[1]] * 2), [1, 2]),
        r"'c'\[0\], 'c'\[1\] are contradictory.*differ by 1.*remove a row",
    ),
    "nearly contradictory": (
        rows(lambda x: jnp.array([x[0] + x[1]] * 2), [1, 1 + 1e-6]),
        "are contradictory",
    ),
    "squared row": (
        rows(lambda x: (x[0] ** 2 + x[1] ** 2 - 1) ** 2),
        "'c': the gradient vanishes on the surface.*f = 0",
    ),
    "expanded square": (rows(lambda x: x[0] ** 2 - 2 * x[0] + 1), "'c': the gradient vanishes"),
    "tangent surfaces": (
        rows(lambda x: jnp.array([x[0] ** 2 + x[1] ** 2, x[0]]), [1, 1]),
        "'c'.*become dependent on the surface.*remove rows",
    ),
    "redundant only on the surface": (
        rows(lambda x: jnp.array([x[0], x[0] * jnp.exp(x[1])])),
        "'c'.*rank deficient",
    ),
    "square system": (rows(jnp.sinh, 1), "'c'.*nothing for a chain to explore.*noise.*CoCoSMC"),
    "too many rows": (
        rows(lambda x: jnp.append(x, x.prod() + x[0] ** 2), [1, 2, 3, 4]),
        "'c'.*nothing for a chain to explore",
    ),
    "many more rows": (
        rows(lambda x: jnp.sinh(jnp.vander(jnp.arange(9.0), 3) @ x / 50)),
        "'c': 3 independent hard rows on 3 unknowns",
    ),
    "constant row": (
        rows(lambda x: jnp.array([x.sum(), 1.0]), [0, 2]),
        r"'c'\[1\] depends on no latent site, and differs from its data by -1.*mask",
    ),
    "sum of a simplex": (simplex_sum, "'c' depends on no latent site.*simplex.*Remove"),
    "rounded readings": (
        lambda: constraint("c", jnp.round(normal("x", 5, loc=normal("mu"))), [1, 0, 2, 1, 1]),
        "does not pass.*rounding state an inequality, such as an interval",
    ),
    "whole numbers": (rows(lambda x: (10 * x[:2]).astype(int), [3, 14]), "does not pass.*rounding"),
    "norm": (rows(lambda x: jnp.linalg.norm(x[:2] - 1)), "'c' does not pass.*norm.*differences"),
    "abs": (rows(lambda x: jnp.array([x[0], abs(x[1] - 1)])), r"Row 'c'\[1\] does not pass"),
    "clipped": (rows(lambda x: jnp.maximum(x.sum(), 0)), "'c' does not pass.*Clipping.*lower, up"),
    "rounded": (rows(lambda x: jnp.round(x.sum()), 1), "'c' does not pass.*rounding.*lower, up"),
    "root": (rows(lambda x: jnp.cbrt(x.sum() - 1)), "'c': the gradient is infinite.*f = 0"),
    "comparison": (rows(lambda x: x.sum() == 1), "'c': `value` is True or False.*a - b"),
    "comparison with zero noise": (rows(lambda x: x[0] > 0, 1, noise=0), "'c'.*True or False"),
    "recorded comparison": (
        ManifoldConstraint(lambda: numpyro.deterministic("c", normal("x") > 0), {"c": True}),
        "'c'.*True or False",
    ),
    "no latents": (lambda: constraint("c", 1.0, obs=1.0), "'c' depends on no latent site"),
    "dice": (dice, "'dice' is a discrete latent site.*Sum it out"),
    "fixed site": (
        rows(lambda x: numpyro.sample("a", dist.Delta(2.0)) * x.sum(), 6),
        "'a' is a Delta.*deterministic",
    ),
    "obs_mask": (ManifoldConstraint(imputed, lift="y"), "'y' has an `obs_mask`.*handlers.mask"),
    "zero total": (rows(lambda x: jnp.exp(x).sum()), "'c': no feasible.*never sum to zero"),
    "saturated": (rows(lambda x: jnp.tanh(x.sum()), 1), "'c'.*(end of a row's range|approach)"),
    "missing reading": (rows(lambda x: x[:2], [1, np.nan]), r"'c'.*nan at index \[1\].*mask"),
    "None among readings": (rows(lambda x: x[:2], [1, None]), r"'c'.*nan at index \[1\].*mask"),
    "masked array": (rows(lambda x: x[:2], np.ma.array([1, 2], mask=[0, 1])), "'c'.*mask"),
    "text": (rows(jnp.sum, "1,5"), "'c': `obs` is not an array of real numbers"),
    "wrong length": (rows(lambda x: x[:2], [1, 2, 3]), r"'c'.*shape \(3,\).*\(2,\).*mask"),
    "column": (rows(lambda x: x[:2], [[1], [2]], noise=0.1), r"'c'.*shape \(2, 1\).*ravel"),
    "column of values": (rows(lambda x: x[:2, None], [1, 2], noise=0.1), r"'c'.*shape \(2,\)"),
    "column of noise": (rows(lambda x: x[:2], noise=[[1], [2]]), r"'c': `noise` has shape"),
    "column in a plate": (column_in_a_plate, r"'c'.*shape \(3, 1\).*ravel"),
    "negative noise": (rows(jnp.sum, noise=-0.1), "'c': `noise`.*positive.*-0.1.*mask"),
    "partly zero noise": (rows(lambda x: x[:2], noise=[0, 1]), "'c': `noise`.*site of their own"),
    "NaN noise": (rows(lambda x: x[:2], noise=[np.nan, 1]), "'c': `noise`.*nan"),
    "no constraint": (lambda: normal("x"), "no constraint site.*NUTS"),
    "no data": (rows(jnp.sum, None), "no constraint site with data.*obs=None"),
    "subsampled": (subsampled, "'rows' is subsampled.*subsample_size"),
    "scaled": (handlers.scale(plane, 2.0), "'total' is scaled"),
    "moving mask": (moving_mask, "'c': a mask depends on a latent"),
    "always NaN": (rows(lambda x: jnp.sqrt(-1 - x @ x)), "'c'.*NaN.*init_to_value"),
    "wrong Jacobian": (rows(wrongly_differentiated), "'c'.*differs from a finite difference"),
    "NumPy": (rows(lambda x: np.sin(x).sum()), "'c': JAX cannot trace.*jax.numpy"),
    "if": (rows(lambda x: x[0] if x[1] > 0 else x[2]), "'c': JAX cannot trace.*`if`"),
    "no derivative": (rows(bare_callback), "'c': JAX cannot differentiate.*custom_vjp"),
    "throwing solver": (rows(always_throws), "throws.*maximum number of.*throw=False"),
    "too large": (
        rows(jnp.cumsum, size=6000),
        "'c': 6,000 rows.*too large.*limit.*banded.*`cumsum`",
    ),
    "unobserved lift": (
        ManifoldConstraint(lambda: normal("y", loc=normal("x")), lift="y"),
        "'y' is named in `lift` but is not observed",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal(case):
    model, message = REFUSALS[case]
    with pytest.raises(ConstraintError, match=message):
        start(model)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "case",
    slow_but(
        [1, 2],
        [
            "infeasible and linear",
            "contradictory",
            "squared row",
            "wrong Jacobian",
            "sum of a simplex",
            "norm",
        ],
    ),
)
def test_refusal_in_single_precision(case):
    test_refusal(case)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("row", "message"),
    slow_but(
        [0],
        [
            (lambda x: jnp.linalg.norm(x[:2] - 1), "'c' does not pass through its data"),
            (lambda x: jnp.array([x.sum(), 2 * x.sum()]), r"'c'\[1\] are redundant.*`jit`.*mask"),
            (
                lambda x: eqx.error_if(x, x[0] < 0, "no solution").sum(),
                "'c'.*no solution.*throw=False",
            ),
        ],
    ),
    ids=["norm", "redundant", "throwing solver"],
)
def test_refusal_under_an_outer_jit(row, message):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(jax.jit(lambda y: start(rows(row, y)).z)(0.0))


@pytest.mark.slow
def test_refusal_of_one_data_set_under_vmap():
    starts = jax.vmap(lambda y: start(rows(lambda x: abs(x[0]), y)).z)
    with pytest.raises(Exception, match="'c' does not pass through its data") as caught:
        jax.block_until_ready(starts(jnp.array([1.0, 0.0])))
    assert "throw=False" not in str(caught.value)


@pytest.mark.slow
def test_an_angle_is_warned_of_as_under_nuts():
    def model():
        constraint("c", jnp.sin(numpyro.sample("angle", dist.VonMises(3, 2))) - normal("y"))

    with pytest.warns(UserWarning, match="circular sample site 'angle'.*CircularReparam"):
        start(model)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "model",
    [
        rows(lambda x: (1e6 + x).sum(), 3e6 + 1),
        rows(lambda x: jnp.vander(jnp.linspace(0, 1, 20), 3) @ x, 1.0, noise=1e-7),
    ],
    ids=["offset", "tiny noise"],
)
def test_what_float32_cannot_resolve_names_the_remedy(model):
    with pytest.raises(ConstraintError, match=r"'c'.*numpyro.enable_x64\(\)"):
        start(model)


@pytest.mark.usefixtures("float32")
def test_a_unit_whose_square_float32_cannot_hold():
    with pytest.raises(ConstraintError, match=r"'x'.*prior spread.*numpyro.enable_x64\(\)"):
        start(lambda: constraint("c", normal("x", 3, scale=1e-20).sum(), obs=3e-20))


@pytest.mark.parametrize(
    "row", slow_but([0], [jnp.max, lambda x: jnp.abs(x).sum()]), ids=["max", "l1"]
)
@pytest.mark.parametrize("corner", [[1.0, 1, 1], [1.0, 0, 0]])
def test_a_start_at_a_corner_is_not_taken_for_a_fold(row, corner):
    state = start(rows(row, 1), init_strategy=init_to_value(values={"x": np.array(corner)}))
    assert row(state.z["x"]) == pytest.approx(1)


def test_a_row_that_is_finite_only_in_a_narrow_slab_is_not_taken_for_flat():
    forward = generic_direction(3)[0]  # the slab holds both lines' centres, and no long move

    def row(x):
        return jnp.where(jnp.abs(x[0] / forward - 0.025) < 0.06, x[0], jnp.nan)

    state = start(rows(row), init_strategy=init_to_value(values={"x": np.zeros(3)}))
    assert state.z["x"][0] == pytest.approx(0)


ON_THE_EDGE = {
    "min": (dist.Uniform(0, 10).expand([2]), jnp.min, 0),
    "max": (dist.Uniform(0, 10).expand([2]), jnp.max, 10),
    "product": (dist.HalfNormal(1e-9).expand([2]), jnp.prod, 0),
    "squares": (dist.Dirichlet(np.ones(4)), lambda v: v[1] ** 2 + v[2] ** 2, 0),
    "corner": (dist.Beta(2, 2).expand([3]), lambda v: v[0] * v[1], 1),
}


@pytest.mark.parametrize("case", slow_but([0], ON_THE_EDGE))
def test_a_surface_on_the_edge_of_the_supports(case):
    prior, row, obs = ON_THE_EDGE[case]
    with pytest.raises(ConstraintError, match=r"the surface lies on their edge.*only where 'v'"):
        start(lambda: constraint("c", row(numpyro.sample("v", prior)), obs=obs))


def test_latents_that_no_row_reads_are_not_said_to_be_on_the_edge():
    def model():
        v = numpyro.sample("v", dist.Exponential().expand([3]))
        numpyro.sample("w", dist.Beta(2, 2))
        constraint("c", v[0] * v[1])

    with pytest.raises(ConstraintError, match=r"only where ('v'\[[01]\],? )+reaches"):
        start(model)


def test_a_latent_that_a_row_makes_tiny_is_not_on_the_edge():
    def model():
        acid, x = numpyro.sample("acid", dist.Uniform()), normal("x", 2)
        constraint("c", [acid - 1e-7, x.sum() ** 2])

    with pytest.raises(ConstraintError, match="the gradient vanishes"):
        start(model)


def test_a_density_with_no_gradient_is_not_called_infeasible():
    def model():
        numpyro.factor("f", jnp.where((m := normal("m")) > 50, jnp.sqrt(m - 50), 0))
        curve()

    with pytest.raises(ConstraintError, match="gradient of the log density is NaN in 'm', where"):
        start(model)


def test_nuts_refuses_a_hard_site():
    with pytest.raises(ConstraintError, match=r"'c' is a hard constraint.*CoCoS"):
        MCMC(NUTS(curve), num_warmup=1, num_samples=1).run(jax.random.key(0))


def test_svi_refuses_a_hard_site():
    svi = SVI(curve, AutoNormal(curve), numpyro.optim.Adam(0.1), Trace_ELBO())
    with pytest.raises(ConstraintError, match=r"'c' is a hard constraint.*CoCoS"):
        svi.run(jax.random.key(0), 1, progress_bar=False)


def test_a_sampler_without_gradients_cannot_ignore_a_hard_site():
    with pytest.raises(RuntimeError, match="valid initial"):
        MCMC(SA(curve), num_warmup=1, num_samples=1).run(jax.random.key(0))


@pytest.mark.parametrize(
    "options",
    [
        {"proposal": "mala"},
        {"step_size": 0},
        {"target_accept_prob": 1},
        {"max_tree_depth": 0},
        {"num_steps": 3},
        {"trajectory_length": -1, "proposal": "hmc"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_option(options):
    with pytest.raises(ConstraintError, match=f"`{next(iter(options))}` must be"):
        CoCoS(plane, **options)


def test_bad_init_params():
    with pytest.raises(ConstraintError, match=r"`init_params`.*'x': \(3,\)"):
        CoCoS(plane).init(jax.random.key(0), 10, {"x": np.zeros(2)}, (), {})


def test_a_handler_around_the_run_is_not_ignored():
    with handlers.condition(data={"total": 5.0}), pytest.raises(ConstraintError, match="Wrap"):
        start(plane)
