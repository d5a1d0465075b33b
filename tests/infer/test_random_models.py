"""Linear-Gaussian models built at random give the conditional Gaussian or a ConstraintError."""

import warnings
from contextlib import ExitStack

import numpy as np
import numpyro
import pytest
from numpyro import handlers
from support import conditional_gaussian, draws_of, normal, run, slow_but, standard_error

from numpyro_coarea import (
    ConstraintError,
    ConstraintWarning,
    ManifoldConstraint,
    constraint,
    diagnose,
)

SIZE = 5
WAYS = ["obs", "condition", "substitute", "handler", "uncondition", "block"]
pytestmark = pytest.mark.skipif(not hasattr(handlers, "uncondition"), reason="an older NumPyro")
FAULTS = {"column mask": "mask has shape", "contradiction": "contradictory|differs from its data"}


class Site:
    """Some rows on the standardised latents, and one of the ways in which people impose them."""

    def __init__(self, rng, name, truth, earlier, fault):
        count, self.name, self.way = (
            rng.integers(2, 5),
            name,
            rng.choice(WAYS[: 4 + 2 * len(earlier)]),
        )
        is_hard = fault == "contradiction" or (fault is None and rng.random() < 0.65)
        self.rows, pool = rng.normal(size=(count, SIZE)), [r for site in earlier for r in site.rows]
        for i in range(1, count):  # at most one or two fresh rows, so that some freedom is left
            pool.append(self.rows[i - 1])
            if is_hard and (i > 1 or earlier or rng.random() < 0.5):
                mix = rng.normal(size=len(pool)) * (rng.random(len(pool)) < 0.5)
                self.rows[i] = mix @ np.array(pool)  # which may be a row of zeros
        self.noise = 0.0 if is_hard else 10 ** rng.uniform(-4, 0)
        self.data = self.rows @ truth + self.noise * rng.normal(size=count)
        self.mask = np.r_[True, rng.random(count - 1) < 0.75]
        self.units = 10.0 ** rng.integers(-12, 13, count)
        self.in_plate, self.is_column = rng.random() < 0.5, fault == "column mask"
        if fault == "contradiction":
            self.rows[1], self.data[1], self.mask[1] = rng.integers(2) * self.rows[0], 7.0, True

    def emit(self, standard):
        value, data = self.units * (self.rows @ standard), np.where(self.mask, self.data, np.nan)
        data, noise = self.units * data, self.units * self.noise if self.noise else None
        around = {
            "condition": handlers.condition(data={self.name: data}),
            "substitute": handlers.substitute(data={self.name: data}),
            "handler": ManifoldConstraint(data={self.name: data}, noise=noise),
            "uncondition": handlers.uncondition(),
            "block": handlers.block(hide=[self.name]),
        }
        with ExitStack() as stack:
            stack.enter_context(around.get(self.way, handlers.scope(prefix="a")))
            if self.in_plate:
                stack.enter_context(numpyro.plate(f"{self.name}_rows", len(data)))
            with handlers.mask(mask=self.mask[:, None] if self.is_column else self.mask):
                if self.way == "handler":
                    numpyro.deterministic(self.name, value)
                else:
                    obs = {"condition": None, "substitute": 0.0}.get(self.way, data)
                    constraint(self.name, value, obs=obs, noise=noise)


@pytest.mark.parametrize("seed", slow_but([0], range(30)))
def test_a_random_model(seed):
    rng = np.random.default_rng(seed)
    sd = 10.0 ** rng.integers(-12, 13, SIZE)
    mean, truth = 2 * sd * rng.normal(size=SIZE), rng.normal(size=SIZE)
    fault = rng.choice([None, *FAULTS], p=[0.8, 0.1, 0.1])
    sites = [Site(rng, "first", truth, [], fault)]
    for name in ["second", "third"][: rng.integers(3)]:
        sites.append(Site(rng, name, truth, [s for s in sites if not s.noise][:1] or [], None))

    def model():
        standard = (normal("x", SIZE, loc=mean, scale=sd) - mean) / sd
        for site in sites:
            site.emit(standard)

    imposed = [site for site in sites if site.way not in ("uncondition", "block")]
    rows, data = (
        np.concatenate([getattr(s, part)[s.mask] for s in imposed]) for part in ("rows", "data")
    )
    noise = np.concatenate([np.full(site.mask.sum(), site.noise) for site in imposed])
    refusal = FAULTS.get(fault)
    if not refusal and noise.min() == 0 and np.linalg.matrix_rank(rows[noise == 0]) == SIZE:
        refusal = "nothing for a chain to explore"
    with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
        if refusal:
            with pytest.raises(ConstraintError, match=refusal):
                run(model)
            return
        mcmc = run(model, draws=2000)
    centre, covariance = conditional_gaussian(0 * truth, np.eye(SIZE), rows, data, noise)
    scores = ((draws_of(mcmc)["x"] - mean) / sd - centre) / np.sqrt(np.diag(covariance))
    # 4.5 standard errors, since the file makes some 250 comparisons.
    for values in (scores, scores**2 - 1):
        assert np.all(np.abs(values.mean(axis=(0, 1))) < 4.5 * standard_error(values))
    assert diagnose(mcmc).ok
