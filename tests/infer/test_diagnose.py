import jax.numpy as jnp
import pytest
from numpyro.infer import MCMC, NUTS
from support import curve, normal, plane, run

from numpyro_coarea import ConstraintError, constraint, diagnose


def findings_of(mcmc):
    return {finding.kind: str(finding) for finding in diagnose(mcmc).findings}


def test_a_healthy_run_reads_plainly():
    report = diagnose(run(curve, chains=2, draws=1000))
    assert report.ok
    assert report.coarea_spread > 1.2
    assert set(report.failures) == {"projection", "reverse", "non_finite", "divergence"}
    assert str(report).startswith("No problems found.\n\nSite 'c': hard, 1 rows, largest residual")


def test_a_pinned_coordinate_and_a_constant_determinant_raise_no_alarm():
    report = diagnose(run(lambda: constraint("c", normal("x", 3)[0], obs=0.1), draws=1000))
    assert report.ok
    assert report.coarea_spread == pytest.approx(1)


def test_chains_on_different_branches():
    def model(loc, level):
        constraint("c", normal("x", loc=loc) ** 2 - normal("y") ** 2, obs=level)

    # Across the narrow gap a chain jumps now and then, so R-hat may be what speaks.
    narrow, wide = (run(model, *gap, chains=8, draws=500) for gap in ((0.5, 1.0), (0.0, 16.0)))
    assert "CoCoSMC" in str(diagnose(narrow).findings[0])
    assert "'c': the chains sit on different branches" in findings_of(wide)["branches"]
    assert "CoCoSMC" in findings_of(wide)["branches"]


def test_a_surface_that_crosses_itself():
    mcmc = run(lambda: constraint("c", normal("x") * normal("y")), chains=4, draws=1000)
    assert "improper" in findings_of(mcmc)["singular"]


def test_too_few_draws():
    assert "ess" in findings_of(run(plane, draws=40, warmup=100))


def test_a_row_that_was_dropped_but_does_not_always_hold():
    def model():
        x = normal("x", 3)
        constraint("c", [x[0] + x[1], x[0] + x[1] + jnp.maximum(x[2] - 2.8, 0)])

    with pytest.warns(UserWarning, match="redundant"):
        mcmc = run(model)
    assert "'c'[1]" in findings_of(mcmc)["off_surface"]


def test_other_kernels_are_refused():
    with pytest.raises(ConstraintError, match="CoCoS"):
        diagnose(MCMC(NUTS(plane), num_warmup=1, num_samples=1))
