from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy.signal import lfilter
from support import curve, normal, plane, run, slow_but

from numpyro_coarea import ConstraintError, constraint, diagnose
from numpyro_coarea.diagnostics import findings
from numpyro_coarea.infer.search.mode_search import ModeSearch
from numpyro_coarea.model.table import Site, SiteTable


def findings_of(mcmc):
    return {finding.kind: str(finding) for finding in diagnose(mcmc).findings}


def offer_start(monkeypatch, latents):
    def restarts(self, *_, **__):
        return np.array([latents]) / self.surface.scale, []

    monkeypatch.setattr(ModeSearch, "restarts", restarts)


def test_a_healthy_run_reads_plainly():
    report = diagnose(run(curve, chains=2, draws=1000))
    assert report.ok
    assert report.coarea_spread > 1.2
    assert set(report.failures) == {"projection", "reverse", "non_finite", "divergence", "jacobian"}
    assert str(report).startswith("No problems found.\n\nSite 'c': hard, 1 row, largest residual")


@pytest.mark.slow
def test_a_pinned_coordinate_and_a_constant_determinant_raise_no_alarm():
    report = diagnose(run(lambda: constraint("c", normal("x", 3)[0], obs=0.1), draws=1000))
    assert report.ok
    assert report.coarea_spread == pytest.approx(1)


@pytest.mark.slow
def test_chains_on_different_branches():
    def model(loc, level):
        constraint("c", normal("x", loc=loc) ** 2 - normal("y") ** 2, obs=level)

    # Across the narrow gap a chain jumps now and then, so R-hat may be what speaks.
    options = {"chains": 8, "draws": 500, "proposal": "nuts"}
    narrow, wide = (run(model, *gap, **options) for gap in ((0.5, 1.0), (0.0, 16.0)))
    assert "CoCoSMC" in str(diagnose(narrow).findings[0])
    assert "'c': the posterior is multimodal" in findings_of(wide)["branches"]
    assert "CoCoSMC" in findings_of(wide)["branches"]


@pytest.mark.parametrize(
    "row",
    slow_but([0], [lambda x: x[0] ** 2 - x[1] ** 2 - 16, lambda x: x.max() - 1]),
    ids=["sheets", "faces"],
)
def test_a_single_chain_that_misses_a_branch(row):
    mcmc = run(lambda: constraint("c", row(normal("x", 2))), draws=1000, proposal="nuts")
    assert "'c': the posterior is multimodal, and the draws miss" in findings_of(mcmc)["branches"]


@pytest.mark.slow
def test_a_branch_with_next_to_no_mass_raises_no_alarm(monkeypatch):
    def model(loc):
        constraint("c", normal("x", loc=loc) ** 2 - normal("y") ** 2, obs=16)

    assert diagnose(run(model, 2.0, draws=1000)).ok
    mcmc = run(model, 4.0, draws=1000)
    assert diagnose(mcmc).ok
    offer_start(monkeypatch, [-4.0, 0])
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_a_remote_start_on_the_same_branch_raises_no_alarm(monkeypatch):
    mcmc = run(plane, draws=1000)
    offer_start(monkeypatch, [31.0, -29, 1])
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_a_jacobian_that_is_nan_where_the_value_is_not():
    def model():
        x = normal("x", 2)
        constraint("c", jnp.where(x > 0, jnp.sqrt(x) ** 2, x).sum(), obs=1)

    assert "jnp.where" in findings_of(run(model, draws=500))["jacobian"]


@pytest.mark.slow
def test_empty_sites():
    def model():
        constraint("nothing", normal("none", 0), obs=[])
        plane()

    assert diagnose(run(model, draws=1000)).ok


@pytest.mark.slow
def test_a_surface_that_crosses_itself():
    mcmc = run(lambda: constraint("c", normal("x") * normal("y")), chains=4, draws=500, warmup=200)
    assert "improper" in findings_of(mcmc)["singular"]


@pytest.mark.slow
def test_too_few_draws():
    assert "ess" in findings_of(run(plane, draws=40, warmup=100))


@pytest.mark.slow
def test_a_dropped_row_is_checked_at_the_draws():
    def model():
        x = normal("x", 3)
        constraint("c", [x[0] + x[1], x[0] + x[1] + jnp.maximum(x[2] - 2.8, 0)])

    with pytest.warns(UserWarning, match="redundant"):
        mcmc = run(model)
    mcmc._states["z"]["x"] = mcmc._states["z"]["x"].at[0, 0, 2].set(3.0)
    assert "'c'[1]" in findings_of(mcmc)["off_surface"]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "bend"), [(500, 0.1), (5000, 0)])
@pytest.mark.optimised
def test_many_latents_raise_no_alarm(size, bend):
    def model():
        b = normal("b", size)
        constraint("c", normal("a", size) + b + bend * b**3, obs=1)

    report = diagnose(run(model, draws=600, warmup=300))
    assert report.ok, report


def test_a_large_site_does_not_excuse_the_r_hat_of_a_small_one():
    table = SiteTable((Site("many", (10_000,)), Site("one", ())), (), ())
    draws = SimpleNamespace(
        table=table, latents=np.random.default_rng(0).normal(size=(2, 20, 10_001))
    )
    ess, r_hat = np.full(10_001, 500), np.r_[np.full(10_000, 1.08), 1]
    assert not findings.unmixed(draws, r_hat, ess)
    r_hat[-1] = 1.06
    assert "1.06 for 'one'" in findings.unmixed(draws, r_hat, ess)[0].message


def test_other_kernels_are_refused():
    with pytest.raises(ConstraintError, match="CoCoS"):
        diagnose(MCMC(NUTS(plane), num_warmup=1, num_samples=1))


@pytest.mark.parametrize(
    ("size", "memory", "r_hat", "is_low"),
    [(40, 0.3, 1.03, False), (40, 0.9, 1.03, True), (40, 0.3, 1.2, True), (4, 0.3, 1.03, True)],
)
def test_a_low_effective_size_in_a_large_site_gets_a_second_opinion(size, memory, r_hat, is_low):
    """Of 800 draws, a memory of 0.3 leaves 430 effective ones, and 0.9 leaves 42."""
    latents = lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(1, 800, size)), 1)
    table = SimpleNamespace(latents=[SimpleNamespace(size=size)])
    draws = SimpleNamespace(latents=latents, table=table)
    found = findings.second_opinion(draws, np.full(size, r_hat), np.full(size, 20.0))
    assert np.all((found < 100) == is_low)
