"""The five field problems of the one-step paper, with held-out data and exact posteriors."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import gelman_rubin
from tqdm.auto import tqdm

from benchmarks.reproduce.study import Study
from numpyro_coarea import problems
from numpyro_coarea.problems import InverseProblem

PROBLEMS = {
    "identity": problems.identity,
    "darcy": problems.layered_darcy,
    "advection": problems.advection,
    "allen_cahn": problems.allen_cahn,
    "navier_stokes": problems.navier_stokes,
}
_LINEAR = ("identity", "advection")
_NUM_CHAINS = 8
_BURN_IN = 16
_PILOT_LENGTH = 500
# Of each chain. Navier–Stokes is so nearly Gaussian that the control variate leaves little error.
_CHAIN_LENGTHS = {"darcy": 640, "allen_cahn": 5000, "navier_stokes": 96}


class Reference(NamedTuple):
    """A data set and its posterior.

    Attributes:
        mean: the field on its grid, like `sd`.
        mean_error: the relative Monte Carlo error of `mean`, as `sd_error` is of `sd`.
        coefficient_rms: the root mean square of each coefficient, which gives the spectrum.
    """

    truth: np.ndarray
    y: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    coefficient_rms: np.ndarray
    mean_error: float = 0.0
    sd_error: float = 0.0
    acceptance: float = np.nan
    r_hat: float = np.nan


def references(study: Study, name: str, model: InverseProblem) -> list[Reference]:
    """Three data sets from the model, or one in a quick run. Each is saved."""
    results, num_cells = [], model.forward.field.grid.num_cells
    for index in range(study.size(3, 1)):
        path = study.directory / "references" / f"{name}_{num_cells}_{index}.npz"
        if not path.exists():
            length = None if name in _LINEAR else study.size(_CHAIN_LENGTHS[name], 16)
            reference = _posterior(model, np.random.RandomState(index), length)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(draft := path.with_suffix(".partial.npz"), **reference._asdict())
            draft.replace(path)
        with np.load(path) as saved:
            results.append(Reference(**{key: value[()] for key, value in saved.items()}))
    return results


def _posterior(model: InverseProblem, rng: np.random.RandomState, length: int | None) -> Reference:
    """The Laplace approximation, which is exact for a linear model, corrected by chains."""
    field = model.forward.field
    # The noise first, so that a finer grid only adds modes to the same data set.
    noise = rng.normal(size=jax.eval_shape(model.forward, np.zeros(model.size)).shape)
    truth = rng.normal(size=model.size)
    y = np.asarray(_readings(model.forward, truth[None]))[0] + model.noise * noise
    mode, axes, shrinkage = _laplace(model, y)

    def propose(length: int) -> tuple[np.ndarray, np.ndarray]:
        white = rng.normal(size=(_NUM_CHAINS, length, model.size))
        proposals = mode + white + ((white @ axes.T) * (shrinkage - 1)) @ axes
        return proposals, _log_posterior(model, y, proposals) + np.sum(white**2, axis=-1) / 2

    if length is not None and length > 2 * _PILOT_LENGTH:
        # A long chain can afford to move its proposals from the mode towards the mean.
        proposals, log_weights = (np.concatenate(each) for each in propose(_PILOT_LENGTH))
        mode = mode + (log_weights - log_weights.mean()) @ (proposals - mode) / len(proposals)
    modes = np.asarray(jax.jit(jax.vmap(field))(np.eye(model.size))).reshape(model.size, -1)
    lost = 1 - shrinkage**2  # the share of the prior's variance, along each axis
    mean, variance = mode @ modes, np.sum(modes**2, axis=0) - lost @ (axes @ modes) ** 2
    rms = np.sqrt(mode**2 + 1 - lost @ axes**2)
    shape = field.grid.shape
    if length is None:
        return Reference(truth, y, mean.reshape(shape), np.sqrt(variance).reshape(shape), rms)

    proposals, log_weights = propose(_BURN_IN + length)
    states = _independence_metropolis(rng, log_weights)[:, _BURN_IN:]
    chains = np.take_along_axis(proposals, states[..., None], axis=1)

    def moments(draws: np.ndarray) -> np.ndarray:
        offsets = (draws - mode) @ modes
        return np.stack([offsets.mean(axis=0), np.mean(offsets**2, axis=0)])

    # The proposals' moments are known, so their own Monte Carlo error is a control variate.
    pairs = zip(chains, proposals[:, _BURN_IN:], strict=True)
    excess = np.array([moments(chain) - moments(proposed) for chain, proposed in pairs])
    shift, spread = excess.mean(axis=0)
    mean, sd = mean + shift, np.sqrt(variance + spread - shift**2)
    errors = excess.std(axis=0, ddof=1) / np.sqrt(_NUM_CHAINS)
    return Reference(
        *(truth, y, mean.reshape(shape), sd.reshape(shape), np.sqrt(np.mean(chains**2, (0, 1)))),
        mean_error=float(np.linalg.norm(errors[0]) / np.linalg.norm(mean)),
        sd_error=float(np.linalg.norm(errors[1] / (2 * sd)) / np.linalg.norm(sd)),
        acceptance=np.mean(np.diff(states) != 0),
        r_hat=gelman_rubin(chains).max(),
    )


def _laplace(model: InverseProblem, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By Gauss–Newton: the mode, the axes that the data inform, and the spread along each."""
    mode = np.zeros(model.size)
    for _ in range(30):
        slopes = np.asarray(_jacobian(model.forward, mode)) / model.noise
        misfit = (y - np.asarray(_readings(model.forward, mode[None]))[0]) / model.noise
        left, singular, axes = np.linalg.svd(slopes, full_matrices=False)
        step = (singular / (1 + singular**2) * ((misfit + slopes @ mode) @ left)) @ axes - mode
        mode = mode + step
        if np.linalg.norm(step) < 1e-2:
            break
    return mode, axes, (1 + singular**2) ** -0.5


def _log_posterior(model: InverseProblem, y: np.ndarray, chains: np.ndarray) -> np.ndarray:
    steps = tqdm(np.swapaxes(chains, 0, 1), desc="reference chains", delay=2)
    readings = np.stack([_readings(model.forward, step).block_until_ready() for step in steps], 1)
    return -(np.sum(((readings - y) / model.noise) ** 2, -1) + np.sum(chains**2, -1)) / 2


def _independence_metropolis(rng: np.random.RandomState, log_weights: np.ndarray) -> np.ndarray:
    """For each chain and step, the index of the proposal at which it stands."""
    states = np.zeros(log_weights.shape, int)
    for step in range(1, log_weights.shape[1]):
        current = np.take_along_axis(log_weights, states[:, step - 1 : step], axis=1)[:, 0]
        is_accepted = -rng.exponential(size=len(states)) < log_weights[:, step] - current
        states[:, step] = np.where(is_accepted, step, states[:, step - 1])
    return states


@jax.jit
def _readings(forward: Any, draws: np.ndarray) -> jax.Array:
    return jax.vmap(forward)(draws)


@jax.jit
def _jacobian(forward: Any, point: np.ndarray) -> jax.Array:
    return (jax.jacfwd if len(point) <= 64 else jax.jacrev)(forward)(point)
