"""Rows as people write them: whole matrices, poses, 0 = 0, and more of them than latents."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import assert_mean, assert_moments, draws_of, each_seed, normal, run, slow_but, start

from numpyro_coarea import CoCoSMC, ConstraintError, ConstraintWarning, constraint, diagnose


def checked_runs(model, dropped, residual=1e-7, **options):
    with pytest.warns(ConstraintWarning, match=f"redundant rows {dropped}"):
        runs = [(draws_of(mcmc), diagnose(mcmc)) for mcmc in each_seed(model, **options)]
    for _, report in runs:
        assert report.ok, report
        assert max(site.max_residual for site in report.sites.values()) < residual
    return {name: np.concatenate([draws[name] for draws, _ in runs]) for name in runs[0][0]}


@pytest.mark.parametrize("form", slow_but([0], ["matrix", "pairs"]))
def test_all_differences(form):
    def model():
        x = normal("x", 3)
        differences = x[:, None] - x
        constraint("c", differences if form == "matrix" else differences[~np.eye(3, dtype=bool)])

    assert_moments(checked_runs(model, ".*: each.* 2 independent", seeds=3)["x"], 0, 3**-0.5)


@pytest.mark.slow
def test_detailed_balance():
    def model():
        p = numpyro.sample("p", dist.Dirichlet(np.ones(3)).expand([3]))
        flux = np.array([[0.5], [0.3], [0.2]]) * p
        constraint("c", flux - flux.T)

    p = checked_runs(model, ".* 3 independent")["p"]
    assert_mean(p[..., [0, 0, 1], [1, 2, 2]], [0.243, 0.143, 0.190], error=0.0003)


@pytest.mark.slow
def test_rows_that_read_zero_equals_zero():
    def model():
        y = normal("y", 3, loc=np.array([6.0, 1, 2]))
        constraint("c", y - jnp.array([y[1] + y[2], y[1], y[2]]))

    assert_mean(checked_runs(model, r"'c'\[1\], 'c'\[2\]:")["y"], [5, 2, 3])


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_the_sum_of_a_simplex_in_single_precision():
    def model():
        p = numpyro.sample("p", dist.Dirichlet(jnp.ones(4)))
        constraint("c", [p.sum(), p[0] + p[1]], obs=[1, 0.3])

    with pytest.warns(ConstraintWarning, match=r"redundant rows 'c'\[0\]:"):
        mcmc = run(model)
    assert_moments(draws_of(mcmc)["p"][..., 0], 0.15, 0.3 / 12**0.5)
    assert diagnose(mcmc).ok


def pose(angles):
    """Of a planar arm with links of unit length."""
    matrix = jnp.eye(4)
    for angle in angles:
        c, s = jnp.cos(angle), jnp.sin(angle)
        matrix @= jnp.array([[c, -s, 0, c], [s, c, 0, s], [0, 0, 1, 0], [0, 0, 0, 1]])
    return matrix


def arm(rows, target):
    def model():
        constraint("pose", rows(normal("q", 5, loc=0.4, scale=0.25)), obs=rows(np.array(target)))

    return model


@pytest.mark.slow
@pytest.mark.parametrize("last", [0.5, np.pi / 2 - 1.5], ids=["oblique", "upright"])
def test_a_pose_is_its_position_and_its_angle(last):
    target = [0.3, 0.5, 0.2, 0.5, last]
    whole = checked_runs(arm(pose, target), ".* 3 independent", seeds=3, warmup=200)["q"]
    plain = run(
        arm(lambda q: jnp.append(pose(q)[:2, 3], q.sum()), target), draws=20_000, warmup=200
    )
    exact = draws_of(plain)["q"][0]
    assert_mean(whole, exact.mean(axis=0), error=exact.std(axis=0) / 100)
    assert_mean((whole - exact.mean(axis=0)) ** 2, exact.var(axis=0), error=exact.var(axis=0) / 50)


@pytest.mark.slow
def test_a_dropped_row_still_chooses_the_branch():
    """The sine alone allows π − 0.2 too, which has most of the prior."""

    def model():
        angle = normal("x", 2, loc=1.0, scale=0.7).sum()
        constraint("c", [jnp.sin(angle), jnp.cos(angle)], obs=[np.sin(0.2), np.cos(0.2)])

    smc = CoCoSMC(model, progress_bar=False)
    with pytest.warns(ConstraintWarning, match=r"redundant rows 'c'\[1\]"):
        smc.run(jax.random.key(0))
    np.testing.assert_allclose(np.cos(smc.get_samples()["x"].sum(axis=1)), np.cos(0.2))
    exact = stats.norm(2, 0.7 * 2**0.5).logpdf(0.2) - np.log(np.cos(0.2))
    assert smc.log_evidence == pytest.approx(exact, abs=4 * smc.log_evidence_se)
    assert smc.log_evidence_se < 0.1


@pytest.mark.slow
def test_a_row_that_is_redundant_in_only_part_of_the_space_confines_the_draws_to_it():
    def model():
        x = normal("x", 3)
        constraint("c", [x[0] + x[1], x[0] + x[1] + jnp.maximum(x[2] - 2.8, 0)])

    x = checked_runs(model, r"'c'\[1\]", draws=2000)["x"]
    assert 2.7 < x[..., 2].max() < 2.801


def direction(obs):
    def model():
        angle = normal("x", 3)[::2].sum()
        constraint("c", [jnp.cos(angle), jnp.sin(angle)], obs=obs)

    return model


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_data_too_rounded_for_dependent_rows_are_refused():
    with pytest.raises(ConstraintError, match=r"contradictory.*more digits"):
        start(direction([0.71, 0.71]))


@pytest.mark.slow
def test_data_that_were_stored_in_single_precision_will_do():
    x = checked_runs(direction(np.float32([0.6, 0.8])), "'c'", seeds=1, residual=1e-6)["x"]
    assert_moments(x[..., 0], np.arctan2(0.8, 0.6) / 2, 0.5**0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_a_dropped_row_rules_out_near_branches_in_single_precision():
    def model():
        u = normal("x", 2).sum()
        constraint("c", [jnp.sin(20 * u), 4 * u])

    smc = CoCoSMC(model, progress_bar=False)
    with pytest.warns(ConstraintWarning, match="redundant"):
        smc.run(jax.random.key(0))
    np.testing.assert_allclose(smc.get_samples()["x"].sum(axis=1), 0, atol=1e-3)
