"""One-step flows over fields, against linear problems whose posterior is known."""

import contextlib
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flows.cases import BRIEF, KEY, SMALL
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from support import conditional_gaussian

from numpyro_coarea import ConstraintError, ConstraintWarning, constraint, flows, pde
from numpyro_coarea.flows import CoCoFlow
from numpyro_coarea.flows.data.field_simulation import field_set
from numpyro_coarea.flows.fit import training
from numpyro_coarea.flows.fit.options import Options
from numpyro_coarea.flows.variables.bridge import Bridge

NOISE, DATA = 0.05, {"y": np.array([0.15, -0.05, 0.1])}
ROD = pde.GaussianField(pde.Grid(16), 8)
ROUGH_ROD = pde.GaussianField(pde.Grid(300), alpha=0.6, kappa=30)
PLATE = pde.GaussianField(pde.Grid(6, ndim=2), 8)


def read(field, theta):
    values = field(theta).ravel()
    return values[np.array([1, 4, 7]) * len(values) // 8]


def model(field, response=jnp.asarray):
    theta = numpyro.sample("theta", dist.Normal().expand([field.num_modes]).to_event(1))
    constraint("y", response(read(field, theta)), obs=None, noise=NOISE)


def posterior(field):
    identity = np.eye(field.num_modes)
    matrix = np.asarray(jax.vmap(partial(read, field))(identity)).T
    return conditional_gaussian(0 * identity[0], identity, matrix, DATA["y"], NOISE)


def errors(flow, field, count=4000):
    mean, covariance = posterior(field)
    modes = np.asarray(jax.vmap(field)(np.eye(field.num_modes)))
    exact = flows.FieldMoments(mean @ modes, np.sqrt(np.diag(modes.T @ covariance @ modes)))
    drawn = flow.sample(KEY, count, DATA)["theta"]
    return flows.field_errors(flows.field_moments(field, drawn), exact)


def train(field, **options):
    options = {"objective": "mean_flow", "fields": {"theta": field}, **BRIEF, **options}
    return CoCoFlow.from_simulations(KEY, model, (field,), **options)


def reloaded(flow, folder):
    flow.save(folder / "flow")
    return CoCoFlow.load(folder / "flow")


@pytest.fixture(scope="module")
def rod():
    return train(ROD, max_steps=300)


@pytest.mark.optimised
def test_one_step_draws_the_posterior_of_a_field(rod):
    assert max(errors(rod, ROD)) < 0.02 + 4 / 8000**0.5
    assert rod.record.is_centred
    assert rod.record.source.num_draws == 10_000
    assert rod.record.ledger["emulator"].value < 1e-6


def test_any_resolution_gives_the_same_functions(rod):
    coefficients = rod.sample(KEY, 5, DATA)["theta"]
    values = rod.sample(KEY, 5, DATA, resolution=48)["theta"]
    assert_allclose(values[:, ::3], jax.vmap(ROD)(coefficients), atol=1e-12)


@pytest.mark.slow
@pytest.mark.optimised
def test_calibration_and_correction_expose_a_biased_field(rod):
    biased = eqx.tree_at(lambda f: f._fitted.latents.centre, rod, replace_fn=lambda c: c + 0.3)
    assert rod.calibrate(KEY, 500, num_samples=19).ok
    assert not biased.calibrate(KEY, 500, num_samples=19).ok
    result = biased.correct(KEY, DATA, num_chains=4, num_samples=500, progress_bar=False)
    mean, covariance = posterior(ROD)
    tolerance = 4 * np.sqrt(np.diag(covariance) / result.effective_size)
    assert np.all(np.abs(result.samples["theta"].mean(axis=0) - mean) < tolerance)
    assert result.shift["theta"] == pytest.approx(0.3, abs=2 * result.shift_floor["theta"])


@pytest.mark.optimised
def test_a_one_step_flow_serves_as_a_prior(rod):
    base = np.linspace(-1, 1, 8)
    image = jax.jit(lambda z: numpyro.handlers.substitute(rod.as_prior, {"z": z})("z", DATA))
    mean, covariance = posterior(ROD)
    variances, axes = np.linalg.eigh(covariance)
    assert_allclose(image(base)["theta"], mean + axes @ (variances**0.5 * (base @ axes)), atol=0.1)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_large_field_is_learned_where_its_data_inform_it(tmp_path):
    flow = train(ROUGH_ROD, max_steps=300)
    assert flow._fitted.architecture.size < 100
    drawn = flow.sample(KEY, 4000, DATA)["theta"]
    assert_array_equal(reloaded(flow, tmp_path).sample(KEY, 4000, DATA)["theta"], drawn)
    # The readings' spread is mostly from modes past the leading ones, unless those are conditioned.
    readings = jax.vmap(partial(read, ROUGH_ROD))(drawn)
    mean, covariance = posterior(ROUGH_ROD)
    matrix = jax.jacfwd(partial(read, ROUGH_ROD))(mean)
    sd = np.sqrt(np.diag(matrix @ covariance @ matrix.T))
    assert_allclose(readings.std(axis=0), sd, rtol=0.02 + 4 / 8000**0.5)
    assert drawn[:, -1].std() == pytest.approx(covariance[-1, -1] ** 0.5, abs=4 / 8000**0.5)
    exact = multivariate_normal(mean, covariance).logpdf(drawn[:200])
    assert abs(np.mean(flow.log_prob({"theta": drawn[:200]}, DATA) - exact)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "is_emulated"),
    [(lambda x: x + 3 * x**2, True), (lambda x: x + 0.1 * jnp.sin(1e4 * x), False)],
    ids=["smooth", "rough"],
)
def test_an_emulator_stands_in_only_for_a_solver_that_it_matches(response, is_emulated):
    options = Options.of({"fields": {"theta": ROD}, **SMALL, "max_steps": 400})
    pairs = field_set(KEY, Bridge(model, (ROD, response), None, ["y"]), 4000, options)
    assert (pairs.ledger["emulator"].status == "measured") == is_emulated
    assert len(np.unique(pairs.groups)) == (len(pairs.data) if is_emulated else 4000)
    noise = (pairs.data - response(jax.vmap(partial(read, ROD))(pairs.latents))) / NOISE
    assert_allclose(np.cov(noise.T), np.eye(3), atol=0.01 + 4 * (2 / len(noise)) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["fno", "podno", "unet"])
@pytest.mark.optimised
def test_an_operator_learns_a_posterior_without_centring(backbone):
    sizes = {"width": 12, "batch_size": 32, "max_steps": 1000}
    flow = train(ROD, backbone=backbone, centre=False, **sizes)
    # The prior is 100% out in the mean, and over 100% in the standard deviation.
    assert max(errors(flow, ROD, 2000)) < 0.2
    if backbone == "fno":
        coarse, fine = (flow.sample(KEY, 50, DATA, resolution=n)["theta"] for n in (16, 48))
        assert 0 < np.abs(fine[:, ::3] - coarse).max() < 0.1 * coarse.std()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "podno", "centre": True},
        {"backbone": "unet", "centre": False},
        {"backbone": "fno", "reference": "white", "objective": "encode_decode_mean_flow"},
    ],
    ids=["podno", "unet", "white"],
)
def test_a_flow_on_a_grid_is_bounded_saved_and_tied_to_it(options, tmp_path, monkeypatch):
    is_white = "reference" in options
    if not is_white:  # Their steps are tested above, and are slow to compile.
        monkeypatch.setattr(training, "_round", lambda key, state, *_: (state, 0.0))
    with pytest.warns(ConstraintWarning, match="White") if is_white else contextlib.nullcontext():
        flow = train(PLATE, num_simulations=200, width=4, batch_size=8, **options)
    # Random weights, so that no path through the network is silent.
    rng = np.random.default_rng(0)
    noisy = partial(jax.tree.map, lambda w: w + 0.2 * rng.standard_normal(w.shape, np.float32))
    flow = eqx.tree_at(lambda f: f._fitted.field.network, flow, replace_fn=noisy)
    drawn, record = flow.sample(KEY, 4, DATA, resolution=6, return_record=True)
    assert drawn["theta"].shape == (4, 7, 7)
    again = reloaded(flow, tmp_path).sample(KEY, 4, DATA, resolution=6)
    assert_array_equal(again["theta"], drawn["theta"])
    with pytest.raises(ConstraintError, match="tied to its grid of 6"):
        flow.sample(KEY, 4, DATA, resolution=12)

    field, data = flow._fitted.field, flow._fitted.context(DATA["y"])
    velocity = jax.jit(jax.vmap(lambda x: field.mean_velocity(0.2, 0.9, x, data)))
    x = rng.standard_normal((50, len(field.metric)), np.float32)
    slopes = np.linalg.norm(velocity(x) - velocity(0 * x), axis=1) / np.linalg.norm(x, axis=1)
    assert 0 < slopes.max() <= record.regularity.lipschitz < np.inf
    assert np.linalg.norm(velocity(0 * x)[0]) <= record.regularity.growth


def test_the_diagnostics_of_prior_draws_match_the_prior():
    draws = np.random.default_rng(0).normal(size=(20_000, 8))
    moments, values = flows.field_moments(PLATE, draws), jax.vmap(PLATE)(draws)
    assert_allclose(moments, [values.mean(axis=0), values.std(axis=0, ddof=1)], atol=1e-12)
    wider = flows.FieldMoments(moments.mean, 1.25 * moments.sd)
    assert_allclose(flows.field_errors(moments, wider), [0, 0.2])
    shells, energies = flows.energy_spectrum(ROD, draws)
    assert_allclose(energies, (9 + (np.pi * shells) ** 2) ** -2.0, rtol=4 * (2 / 20_000) ** 0.5)
    titles = [axes.get_title() for axes in flows.plot_errors(PLATE, draws[0], moments, wider).axes]
    assert "error: 20.0%" in titles
    (axes,) = flows.plot_spectra(ROD, {"prior": draws}).axes
    assert_allclose(axes.lines[0].get_ydata(), energies[1:])
    with pytest.raises(ConstraintError, match="without `resolution`"):
        flows.field_moments(PLATE, values)


def scaled_prior():
    constraint("y", numpyro.sample("theta", dist.Normal(0, 2).expand([8])), obs=np.zeros(8))


def with_a_second_site():
    numpyro.sample("offset", dist.Normal())
    model(ROD)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (partial(model, ROD), {"fields": {"y": ROD}}, "not a latent site"),
        (partial(model, ROD), {"fields": {"theta": ROUGH_ROD}}, r"shape \(301,\)"),
        (partial(model, ROD), {"fields": ROD}, "must be a dict"),
        (partial(model, ROD), {"fields": None, "backbone": "fno"}, "0 are marked"),
        (partial(model, ROD), {"fields": {"theta": ROD.on(pde.Grid(4))}, "backbone": "fno"}, "4 c"),
        (partial(model, ROD), {"objective": "meanflow"}, "must be one of"),
        (partial(model, ROD), {"reference": "white", "centre": True}, "centre=False"),
        (partial(model, ROD), {"num_modes": 4}, "sizes an operator"),
        (scaled_prior, {}, "not standard normal"),
        (with_a_second_site, {"backbone": "fno"}, "draw one field"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(model, options, message):
    with pytest.raises(ConstraintError, match=message):
        CoCoFlow.from_simulations(KEY, model, **{"fields": {"theta": ROD}, **options})


@pytest.mark.slow
def test_a_field_may_stand_beside_other_sites():
    options = {"objective": "mean_flow", "fields": {"theta": ROD}, "centre": False, **BRIEF}
    flow = CoCoFlow.from_simulations(KEY, with_a_second_site, num_simulations=2000, **options)
    drawn = flow.sample(KEY, 3, DATA, resolution=10)
    assert (drawn["offset"].shape, drawn["theta"].shape) == ((3,), (3, 11))
