"""A field whose surface turns away from its first chart: a ring, in 160 dimensions."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from field_cases import SCALES, SIZE, TURN, hidden, linear
from scipy import special, stats
from support import assert_mean, draws_of, normal, run

from numpyro_coarea import constraint, diagnose, diagnostics
from numpyro_coarea.manifold.atlas import fitting

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

RADIUS, PULL = 1.5, 0.8
ANGLE = stats.vonmises(RADIUS * PULL)
FAR_SIDE = 2 * ANGLE.sf(np.pi / 2)  # 18%, which no line along the first normal reaches


def ring(solver=None, has_amplitude=False):
    z = normal("z", SIZE, loc=PULL * SCALES * TURN[:, 0], scale=SCALES)
    x = hidden(z)[:2] if solver is None else solver(z)
    if has_amplitude:
        x *= numpyro.sample("a", dist.LogNormal(0, 0.1))
    constraint("c", jnp.sum(x**2), obs=RADIUS**2)


def behind_a_solver():
    return linear(TURN[:, :2].T / SCALES)


@pytest.mark.parametrize("is_outside", [False, True])
def test_charts_of_low_rank_are_split_to_go_round(is_outside):
    mcmc = run(ring, behind_a_solver() if is_outside else None, draws=5000, warmup=200)
    x, atlas = hidden(draws_of(mcmc)["z"]), mcmc.last_state.atlas
    assert_mean(x[..., 0] < 0, FAR_SIDE, unlike=0)
    assert_mean((x[..., 2:] ** 2).mean(axis=-1), 1)
    assert atlas.axes.shape[1] < SIZE / 4
    report = diagnose(mcmc, scout=False)
    assert report.ok, report
    assert report.moves.jumps.out_of_reach < FAR_SIDE / 3
    if is_outside:  # a stay beyond the charts' reach lasts until a local move ends it
        assert (report.moves.local, mcmc.last_state.jumps.size) == ("nuts", 32)
    else:
        found = diagnostics.evidence(mcmc, num_proposals=2048)
        exact = np.log(special.i0(RADIUS * PULL) / 2) - (RADIUS**2 + PULL**2) / 2
        assert found.log_evidence == pytest.approx(exact, abs=4 * found.standard_error)


def test_local_moves_go_round_where_the_chart_cannot_be_split():
    mcmc = run(ring, None, True, draws=3000, warmup=200)
    assert mcmc.last_state.atlas.drift is not None
    a = np.exp(np.linspace(-0.6, 0.6, 201))
    radius = RADIUS / a
    weights = stats.norm.pdf(np.log(a), 0, 0.1) * special.i0(radius * PULL) / a**2
    weights *= np.exp(-(radius**2) / 2)
    exact = np.average(2 * stats.vonmises(radius * PULL).sf(np.pi / 2), weights=weights)
    assert_mean(hidden(draws_of(mcmc)["z"])[..., 0] < 0, exact, unlike=0)


def test_a_fold_that_set_up_missed_is_flagged(monkeypatch):
    monkeypatch.setattr(fitting, "_FOLDED", 1.0)
    report = diagnose(run(ring, behind_a_solver(), draws=300, warmup=200), scout=False)
    assert "may curve away" in str(report).replace("\n  ", " ")
