"""`laplace`, which is a posterior's first chart read as a Gaussian."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from numpyro_coarea._util.arguments import as_count, require_key
from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea._util.progress import obeying_progress_bar
from numpyro_coarea._util.tracing import require_untraced
from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.external.meter import setting_up
from numpyro_coarea.infer.laplace.check import MIN_PROPOSALS, Check, checked
from numpyro_coarea.infer.plan import Plan
from numpyro_coarea.infer.planning.charting import local_plan, require_chart_limits
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.prepare.series import cut_series
from numpyro_coarea.infer.warm_start import WarmStart, guesses_among
from numpyro_coarea.manifold.atlas import charts, first
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.fitting import first_order, most_products
from numpyro_coarea.manifold.atlas.reuse import Precedent
from numpyro_coarea.manifold.atlas.stacking import as_atlas
from numpyro_coarea.manifold.descent import descend, visit
from numpyro_coarea.manifold.laplace.curvature import products_at, trace_beyond
from numpyro_coarea.manifold.laplace.derivatives import Derivatives
from numpyro_coarea.manifold.laplace.hyperparameters import Mode
from numpyro_coarea.manifold.laplace.modes import descended
from numpyro_coarea.manifold.surface import Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.prior import require_proper_prior
from numpyro_coarea.model.solver_errors import SolverRaised, catching_solver_errors, solver_error

_MANY_GUESSES = 256  # of how the surface bends away, where solves are cheap
_NO_GAIN, _OFF_THE_MODE = 1e-10, 0.5  # nats, and standard deviations
_BATCH = 64  # draws


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    """What `laplace` returns.

    Attributes:
        mode: by latent site, the point of the surface at which prior × likelihood is highest, in
            unconstrained coordinates. A field's hyperparameters are at their marginal's mode.
        progress_bar: whether `check` shows its progress.
    """

    mode: dict[str, np.ndarray]
    _prepared: Prepared
    _surface: Surface
    _atlas: Atlas
    _log_evidence: float
    progress_bar: bool

    @property
    def log_evidence(self) -> float:
        """Laplace's estimate of the log density of the data, with the co-area factor.

        Raises:
            ConstraintError: if there is none, as under an improper prior.
        """
        self._prepared.require_density()
        remedy = "do without the evidence, which needs a normalised prior"
        require_proper_prior(self._prepared.model.first_trace(), remedy)
        return self._log_evidence

    def sample(self, key: Array, n: int) -> dict[str, Array]:
        """Draws of the Gaussian, for no solve. They meet the constraints only to first order.

        Args:
            key: a random key.
            n: how many.

        Returns:
            The latent sites, each with a leading axis of length `n`.

        Examples:
            >>> fit.sample(jax.random.key(1), 500)["x"].shape
            (500, 3)
        """
        require_key(key)
        program, keys = self._prepared.evaluator.program, jax.random.split(key, as_count("n", n))
        return quick_jit(_Drawn(program.table.num_latents))(program.latents_fn, self._atlas, keys)

    @obeying_progress_bar
    def check(self, key: Array, n: int = 100) -> Check:
        """Importance sampling from `n` points, solved onto the surface, and a look for other modes.

        Up to a quarter lie far out along single latents, to see a heavy tail. The rest are draws.

        Args:
            key: a random key.
            n: how many, at least 16. Each takes about ten solves and one Jacobian.

        Returns:
            A `Check`, with `ok` and the `findings`. Print it to read it.

        Examples:
            >>> fit.check(jax.random.key(1), 100).ok
            True
        """
        require_key(key)
        count = as_count("n", n, MIN_PROPOSALS)
        return _spending(self._prepared, partial(checked, key, self._surface, self._atlas, count))

    def _as_warm_start(self) -> WarmStart:
        guesses = guesses_among({name: each[None] for name, each in self.mode.items()})
        return WarmStart(guesses, Precedent(self._atlas))

    def _prepared_for(self, request: Request) -> Prepared | None:
        """Its own set-up, unless a kernel with these wishes would make another."""
        own = self._prepared
        if not request.is_default or request.prefer_forward or request.dense_mass:
            return None
        return None if cut_series(replace(own.request, may_cut=request.may_cut), own.table) else own

    def __repr__(self) -> str:
        sites = ", ".join(map(repr, self.mode))
        return f"Laplace's approximation over {sites}. `check` says how far to trust it."


@obeying_progress_bar
def laplace(
    key: Array, model: Callable, /, *args: Any, progress_bar: bool = True, **kwargs: Any
) -> Laplace:
    """The mode on the surface and a Gaussian about it, from a few hundred solves.

    The Gaussian allows for the surface's curvature, and for the slope of the co-area factor. A
    field's unknown amplitude, length or noise is integrated over. Unlike `CoCoS` it is not exact.

    Args:
        key: a random key, for the draws that measure how the surface bends away.
        model: a NumPyro model with at least one constraint or inequality.
        *args: its positional arguments.
        progress_bar: whether long work shows its progress.
        **kwargs: its keyword arguments.

    Returns:
        A `Laplace`, with `mode`, `log_evidence`, `sample` and `check`.

    Raises:
        ConstraintError: for a model that `CoCoS` would refuse, or one with no mode to be found.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> fit = laplace(jax.random.key(0), model, 3.0)
        >>> fit.mode["x"].round(6).tolist()
        [1.0, 1.0, 1.0]
        >>> round(fit.log_evidence, 3)  # that of N(0, 3) at 3
        -2.968
    """
    require_key(key)
    require_untraced((key, args, kwargs), "`laplace` runs on the host. Call it outside any `jit`.")
    request = Request(BoundModel.of(model, args, kwargs).as_sampled(), reads_linear=True)
    return _spending(prepare(request), partial(_fitted, key, progress_bar))


def _fitted(key: Array, progress_bar: bool, prepared: Prepared) -> Laplace:
    mode_search = prepared.mode_search
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    surface, mode = _surface_and_mode(prepared)
    derivatives = Derivatives(surface, mode_search.field.priors, mode.fixed)
    guesses = rng, first.NUM_GUESSES if mode_search.is_expensive else _MANY_GUESSES
    (chart,), (shape,) = first.first_charts(derivatives, [mode], most_products(surface), guesses)
    plane, stretch = shape.plane, shape.stretch
    slope = plane.tangent(plane.at.gradient * plane.spread)
    slope += (stretch.widths - 1) * (stretch.directions @ slope) @ stretch.directions
    if not np.linalg.norm(slope) < _OFF_THE_MODE:
        raise np.linalg.LinAlgError("the optimisation does not converge")
    atlas = as_atlas([chart], 1, units := charts.units(surface))
    rank = len(chart.axes) - chart.num_hyperparameters
    kept = stretch.leading(min(rank, len(stretch.widths)), plane)
    trace = trace_beyond(plane, products_at(derivatives, plane), kept.directions, rng)
    log_volume = atlas.log_volume[0] + (chart.dimension * np.log(2 * np.pi) - trace) / 2
    z = charts.read(chart, mode.position)[0]
    log_evidence = log_volume + z @ z / 2 - plane.at.potential - plane.half_log_det
    latents = (mode.position * units)[: surface.num_latents].astype(units.dtype)
    sites = jax.device_get(prepared.evaluator.program.latents_fn(latents))
    return Laplace(sites, prepared, surface, atlas, float(log_evidence), progress_bar)


def _surface_and_mode(prepared: Prepared) -> tuple[Surface, Mode]:
    """Readings are lifted unless they are too many. The mode is as near as the solver allows."""
    mode_search, table = prepared.mode_search, prepared.table
    surface = first_order(prepared.surface)
    seeds = prepared.start[None] if mode_search.is_expensive else mode_search.seeds()[:1]
    if not mode_search.field.is_dense:
        has_gradient = prepared.evaluator.traits.has_gradient
        noisy = [site.name for site in table.lifted if has_gradient and not site.is_inequality]
        plan = local_plan(prepared, Plan(None, tuple(sorted(noisy))))
        require_chart_limits(table, plan.surface(table, surface), "`laplace`", "Run CoCoS instead")
        bottom = descend(surface, visit(surface, seeds[0]), _NO_GAIN).position
        return plan.surface(table, surface), Mode(plan.position(table, bottom).astype(float))
    (mode,) = mode_search.modes(seeds)
    derivatives = Derivatives(surface, mode_search.field.priors, mode.fixed)
    for small_step in (0.03, np.finfo(surface.scale.dtype).eps ** 0.3):
        found = descended(derivatives, mode.position.astype(float), small_step)
        mode = mode._replace(position=found.position) if found else mode
    return surface, mode


def _spending(prepared: Prepared, work: Callable[[Prepared], Any]) -> Any:
    names = prepared.table.site_names()
    try:
        with setting_up(prepared.solvers), catching_solver_errors(), np.errstate(all="ignore"):
            return work(prepared)
    except SolverRaised as error:
        raise solver_error(names, error) from error
    except np.linalg.LinAlgError as error:
        raise ConstraintError(
            f"{names}: `laplace` found no mode ({error}). The posterior may peak at a kink, at a "
            "fold or nowhere. Run CoCoS, which needs no mode."
        ) from error


@dataclass(frozen=True)
class _Drawn:
    num_latents: int

    def __call__(self, latents_fn: Callable, atlas: Atlas, keys: Array) -> dict[str, Array]:
        def draw(key: Array) -> dict[str, Array]:
            z = jax.random.normal(key, (atlas.num_drawn,), atlas.centre.dtype)
            return latents_fn(charts.placed(atlas, 0, z).position[: self.num_latents])

        return lax.map(draw, keys, batch_size=_BATCH)
