"""The rejection arbiter: prior draws whose residual is small."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_coarea._util.arguments import require_counts, require_positive
from numpyro_coarea.baselines.draws import Draws, from_weighted
from numpyro_coarea.diagnostics import Summary, w1, w1_floor
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.flat import FlatModel
from numpyro_coarea.model.prior import PriorDraw, draw_prior

if TYPE_CHECKING:
    from pandas import DataFrame


def rejection(
    key: Array,
    model: Callable,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    band: float,
    num_samples: int = 1000,
    max_proposals: int = 10**8,
    batch_size: int = 1024,
    progress_bar: bool = True,
) -> Draws:
    """Independent prior draws with ‖residual‖ < `band`. Exact only as the band shrinks to zero.

    A noisy site adds simulated noise to its residual. Other likelihoods weigh the kept draws.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        band: in the units of the constraint sites.
        num_samples: how many draws.
        max_proposals: when to give up.
        batch_size: how many proposals are in memory at once.
        progress_bar: whether to show progress.

    Returns:
        The `Draws`.

    Raises:
        ConstraintError: if a prior is improper, or `max_proposals` are not enough.

    Examples:
        >>> key, model = jax.random.key(0), problems.curve()
        >>> found = baselines.rejection(key, model, (0.0,), band=0.05, progress_bar=False)
        >>> round(found.acceptance, 2)
        0.03
    """
    require_positive(band=band, max_proposals=max_proposals)
    require_counts(2, num_samples=num_samples)
    require_counts(batch_size=batch_size)
    flat = FlatModel(model, model_args, model_kwargs)
    names = flat.table.site_names()
    proposal_key, resampling_key = jax.random.split(key)

    @jax.jit
    def propose(index: int) -> PriorDraw:
        keys = jax.random.split(jax.random.fold_in(proposal_key, index), batch_size)
        return jax.vmap(lambda key: draw_prior(flat, key))(keys)

    points, log_weights, num_kept, num_batches, nearest = [], [], 0, 0, np.inf
    with tqdm(total=num_samples, desc=f"band {band:g}", disable=not progress_bar) as bar:
        while num_kept < num_samples:
            if num_batches * batch_size >= max_proposals:
                raise ConstraintError(
                    f"{names}: {num_kept} of {num_batches * batch_size:,} proposals fell in the "
                    f"band of {band:g}, and the nearest was at {nearest:.3g}. Widen `band`, lower "
                    "`num_samples` or raise `max_proposals`."
                )
            batch = propose(num_batches)
            distance = np.asarray(batch.distance)
            kept = np.flatnonzero(distance < band)
            if len(kept):
                points.append(np.asarray(batch.point)[kept])
                log_weights.append(np.asarray(batch.log_likelihood)[kept])
                bar.update(min(len(kept), num_samples - num_kept))
            num_kept, num_batches = num_kept + len(kept), num_batches + 1
            nearest = np.fmin.reduce(distance, initial=nearest)
    samples = flat.unflatten(np.concatenate(points)[:num_samples])
    acceptance = num_kept / (num_batches * batch_size)
    weights = np.concatenate(log_weights)[:num_samples]
    return from_weighted(resampling_key, samples, weights, acceptance)


def band_convergence(
    key: Array,
    model: Callable,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    bands: Sequence[float],
    **options: Any,
) -> "DataFrame":
    """Run `rejection` at several bands, and tabulate how the latents' law converges.

    `floor` is the W1 to expect between two halves of a run, and `w1_to_next` the W1 to the next
    narrower band. A band is narrow enough only once the second has fallen to the first.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        bands: at least two widths.
        **options: those of `rejection`.

    Returns:
        A pandas table with a row for each band, the widest first.

    Raises:
        ConstraintError: as `rejection` does.

    Examples:
        >>> key, model = jax.random.key(0), problems.curve()
        >>> options = {"bands": [0.4, 0.2], "progress_bar": False}
        >>> list(baselines.band_convergence(key, model, (0.0,), **options))
        ['acceptance', 'effective_size', 'floor', 'w1_to_next']
    """
    if np.ndim(bands) != 1 or len(set(bands)) < 2:
        raise ConstraintError(f"`bands` must list at least two different widths: got {bands!r}.")
    flat, runs = FlatModel(model, model_args, model_kwargs), {}
    for index, band in enumerate(sorted(set(bands), reverse=True)):
        run_key = jax.random.fold_in(key, index)
        run = rejection(run_key, model, model_args, model_kwargs, band=band, **options)
        runs[band] = Draws(flat.latents(run.samples), run.effective_size, run.acceptance)
    return convergence_table(runs)


def convergence_table(runs: dict[float, Draws]) -> "DataFrame":
    """`runs` are by band, the widest first."""
    import pandas as pd

    summaries = [Summary.of(run.samples, run.effective_size) for run in runs.values()]
    columns = {
        "acceptance": [run.acceptance for run in runs.values()],
        "effective_size": [run.effective_size for run in runs.values()],
        "floor": [w1_floor(summary) for summary in summaries],
        "w1_to_next": [*map(w1, summaries, summaries[1:]), np.nan],
    }
    return pd.DataFrame(columns, pd.Index(runs, name="band"))
