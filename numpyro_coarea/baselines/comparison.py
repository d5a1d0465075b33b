"""Every method on one model, in one table."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
from jax import Array
from numpyro.infer import MCMC

from numpyro_coarea._util.arguments import require_counts, require_positive
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea.baselines.draws import Draws, from_chains
from numpyro_coarea.baselines.gauss_newton import projection
from numpyro_coarea.baselines.kernels import Hausdorff, Tikhonov
from numpyro_coarea.baselines.penalty import guided_langevin, soft_penalty
from numpyro_coarea.baselines.residual_band import rejection
from numpyro_coarea.diagnostics import Summary, coverage, moment_errors, w1, w1_floor
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.model.flat import FlatModel

if TYPE_CHECKING:
    from pandas import DataFrame

_NUM_CHAINS = 4
_NUM_WARMUP = 500


@obeying_progress_bar
def compare(
    key: Array,
    model: Callable,
    model_args: tuple = (),
    model_kwargs: dict | None = None,
    *,
    reference: Mapping[str, Any] | Summary | None = None,
    band: float | None = None,
    noise: float | None = None,
    damping: float | None = None,
    num_samples: int = 4000,
    progress_bar: bool = True,
) -> "DataFrame":
    """Run CoCoS, `Hausdorff` and both projections, and tabulate their errors on the latent sites.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        model_args: its positional arguments, as a tuple.
        model_kwargs: its keyword arguments.
        reference: independent draws by site, or their Summary. By default further CoCoS chains, and
            then CoCoS's row shows the Monte Carlo error and is no evidence that it is right.
        band: adds `rejection` with this band.
        noise: adds `soft_penalty` and `guided_langevin` with this noise.
        damping: adds `Tikhonov` with this damping.
        num_samples: for each method.
        progress_bar: whether to show progress.

    Returns:
        A pandas table with a row for each method. The manual's page on shortcuts explains its
        columns.

    Raises:
        ConstraintError: if a prior is improper, or the model has an inequality.

    Examples:
        >>> key, model = jax.random.key(0), problems.quadric()
        >>> table = baselines.compare(key, model, (1.0,), num_samples=1000, progress_bar=False)
        >>> list(table.index)
        ['CoCoS', 'Hausdorff', 'projection', 'weighted projection']
    """
    require_counts(100, num_samples=num_samples)
    settings = {"band": band, "noise": noise, "damping": damping}
    require_positive(**{name: value for name, value in settings.items() if value is not None})
    flat = FlatModel(model, model_args, model_kwargs)
    if reference is not None and not isinstance(reference, Summary):
        reference = Summary.of(flat.latents(reference))
    size = sum(map(math.prod, flat.shapes.values()))
    if reference is not None and len(reference.mean) != size:
        raise ConstraintError(
            f"The reference has {len(reference.mean)} coordinates, and the latent sites have "
            f"{size}. Summarise the latent sites alone."
        )
    keys = iter(jax.random.split(key, 8))

    def chains(kernel: CoCoS, num_chains: int = _NUM_CHAINS) -> dict[str, Any]:
        mcmc = MCMC(
            kernel,
            num_warmup=_NUM_WARMUP,
            num_samples=num_samples // _NUM_CHAINS,
            num_chains=num_chains,
            chain_method="vectorized",
            progress_bar=progress_bar,
        )
        mcmc.run(next(keys), *flat.model.args, **flat.model.kwargs)
        return flat.latents(mcmc.get_samples(group_by_chain=True))

    def independent(method: Callable[..., Draws], **options: Any) -> Draws:
        options.update(num_samples=num_samples, progress_bar=progress_bar)
        run = method(next(keys), model, model_args, model_kwargs, **options)
        return Draws(flat.latents(run.samples), run.effective_size, run.acceptance)

    exact = chains(CoCoS(model), _NUM_CHAINS * (2 if reference is None else 1))
    if reference is None:
        spare = from_chains({name: values[_NUM_CHAINS:] for name, values in exact.items()})
        reference = Summary.of(spare.samples, spare.effective_size)
    runs = {
        "CoCoS": from_chains({name: values[:_NUM_CHAINS] for name, values in exact.items()}),
        "Hausdorff": from_chains(chains(Hausdorff(model))),
        "projection": independent(projection),
        "weighted projection": independent(projection, weighted=True),
    }
    if band is not None:
        runs["rejection"] = independent(rejection, band=band)
    if noise is not None:
        runs["soft penalty"] = from_chains(chains(CoCoS(soft_penalty(model, noise=noise))))
        runs["guided Langevin"] = independent(guided_langevin, noise=noise)
    if damping is not None:
        runs["Tikhonov"] = from_chains(chains(Tikhonov(model, damping=damping)))
    return error_table(runs, reference)


def error_table(runs: Mapping[str, Draws], reference: Summary) -> "DataFrame":
    import pandas as pd

    def row(run: Draws) -> dict[str, float]:
        distance = w1(run.samples, reference)
        errors = moment_errors(run.samples, reference)._asdict()
        return {
            "w1": distance,
            "w1_over_floor": distance / w1_floor(reference, run.effective_size),
            **{f"{moment}_error": error for moment, error in errors.items()},
            "coverage_90": coverage(run.samples, reference),
            "effective_size": run.effective_size,
            "acceptance": run.acceptance,
        }

    return pd.DataFrame([row(run) for run in runs.values()], pd.Index(runs, name="method"))
