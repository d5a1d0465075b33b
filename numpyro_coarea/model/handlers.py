"""The ways to put a constraint or an inequality in a model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, TracebackType
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.primitives import Messenger, apply_stack

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.model.enclosure import (
    SUBSTITUTED,
    Enclosure,
    active_handlers,
    carry_masks_out,
    masks_inside,
    read_enclosure,
)
from numpyro_coarea.model.inequalities import BOUNDED, Within
from numpyro_coarea.model.sites import (
    LIFTABLE,
    TAG,
    Exact,
    as_floats,
    distribution,
    unwrap,
)


def constraint(name: str, value: Any, obs: Any = 0.0, *, noise: Any = None) -> Array:
    """Demand that `value == obs`, inside a NumPyro model.

    Each entry of `value` is one equation, called a row. How a row is written matters: `a - b = 0`
    and `a / b - 1 = 0` give different posteriors.

    Args:
        name: the site's name.
        value: a real function of the latent sites, of any shape.
        obs: the data, which broadcast to `value`. Noisy readings may also repeat along leading
            axes. None conditions on nothing: the site then records the value plus its noise, so
            that `Predictive` simulates data. `Predictive` shows a hard site's value in any case.
        noise: a standard deviation, as a number, an array or a latent site's value. The site is
            then the likelihood `Normal(value, noise)`. None, or all zeros, makes it hard: exact.

    Returns:
        `value`, as an array.

    Raises:
        ConstraintError: if `obs` or `noise` does not fit the shape of `value`, if `noise` is
            negative or partly zero, or if `value` is a comparison.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> simulated = numpyro.infer.Predictive(model, num_samples=5)(jax.random.key(0), None)
        >>> np.allclose(simulated["total"], simulated["x"].sum(axis=1))
        True
    """
    fn, data = distribution(name, value, obs, noise)
    around = read_enclosure(name, fn, active_handlers(), has_data=obs is not None)
    if data is None and isinstance(fn, Exact) and not around.is_conditioned:
        site = {"type": "deterministic", "name": name, "value": fn.loc, "cond_indep_stack": []}
        apply_stack(site | ({SUBSTITUTED: True} if around.is_substituted else {}))
    elif active_handlers():
        numpyro.sample(name, fn, obs=_as_recorded(name, fn, data, around), infer={TAG: True})
    return jnp.asarray(as_floats(name, "value", value))


def inequality(name: str, value: Any, lower: Any = None, upper: Any = None) -> Array:
    """Demand that `lower <= value <= upper`, entry by entry.

    CoCoS samples it with no wall to run into, and CoCoSMC's evidence includes its probability. To
    other NumPyro tools it is a factor of 0 or −∞, and `Predictive` shows its value.

    Args:
        name: the site's name.
        value: a differentiable function of the latent sites, of any shape.
        lower: a number or an array, which may depend on latents. None or −∞ is no bound.
        upper: likewise. It must not be below `lower`. An entry with equal ends is an equation.

    Returns:
        `value`.

    Raises:
        ConstraintError: if there is no bound, if a bound does not fit the shape of `value`, or if
            `value` is a comparison.

    Examples:
        >>> def rising():
        ...     levels = numpyro.sample("levels", dist.Normal().expand([3]))
        ...     inequality("rises", jnp.diff(levels), lower=0)
        >>> falling = {"levels": jnp.array([0.0, 2.0, 1.0])}
        >>> float(numpyro.infer.util.log_density(rising, (), {}, falling)[0])
        -inf
    """
    fn = Within.of(name, value, lower, upper)
    around = read_enclosure(name, fn, active_handlers(), has_data=True)
    if active_handlers():
        around.require_fit(name, fn.shape())
        holds = fn.loc if around.is_switched_off else np.ones(fn.shape(), fn.loc.dtype)
        numpyro.sample(name, fn, obs=holds, infer={TAG: True})
    return jnp.asarray(as_floats(name, "value", value))


def _as_recorded(name: str, fn: Any, data: Any, around: Enclosure) -> Any:
    """A hard site that is switched off imposes nothing, so it shows its value and not its data."""
    if data is not None:
        around.require_fit(name, data.shape)
    return fn.loc if isinstance(fn, Exact) and around.is_switched_off else data


class ManifoldConstraint(Messenger):
    """Constrain a model without editing it: as a wrapper, a decorator or a `with` block.

    Args:
        fn: the model.
        data: readings by site. Each named `numpyro.deterministic` or `constraint` site becomes a
            constraint on its readings, and still hands its own value to the rest of the model.
        noise: a standard deviation for all of `data`, or a dict of them by site. A `constraint`
            site that is given none keeps its own.
        lift: names of observed Normal, LogNormal or StudentT sites for CoCoS to lift.
        bounds: a pair (lower, upper) by site, as for `inequality`. Each names a deterministic site,
            which stays among CoCoS's draws.

    Raises:
        ConstraintError: if a name matches no site, or a site of the wrong kind.

    Examples:
        >>> def theirs():
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     numpyro.deterministic("total", x.sum())
        >>> ours = ManifoldConstraint(theirs, data={"total": 3.0})  # a model for CoCoS
        >>> trace = numpyro.handlers.trace(numpyro.handlers.seed(ours, 0)).get_trace()
        >>> trace["total"]["is_observed"]
        True
    """

    _bounds: Mapping[str, tuple] = MappingProxyType({})  # for those pickled by an earlier release

    def __init__(
        self,
        fn: Callable | None = None,
        data: Mapping[str, Any] | None = None,
        *,
        noise: Any = None,
        lift: str | Iterable[str] = (),
        bounds: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> None:
        # First, since it copies the model's attributes onto this object.
        super().__init__(fn)
        if data is not None and not hasattr(data, "items"):
            raise ConstraintError("`data` must be a dict from site names to their readings.")
        readings = {} if data is None else dict(data.items())
        by_site = dict(noise) if isinstance(noise, Mapping) else dict.fromkeys(readings, noise)
        self._data = {name: _frozen(name, "data", value) for name, value in readings.items()}
        self._noise = {name: _frozen(name, "noise", value) for name, value in by_site.items()}
        self._lift = frozenset([lift] if isinstance(lift, str) else lift)
        self._bounds = _frozen_bounds({} if bounds is None else bounds)
        self._seen: set[str] = set()
        # Not kept in the message, whose unknown keys become static data in a trace's pytree.
        self._own_values: dict[int, Any] = {}
        if stray := sorted(self._noise.keys() - self._data.keys()):
            raise ConstraintError(f"`noise` names {stray}, which `data` lacks. Add their readings.")
        if noise is not None and not self._data:
            raise ConstraintError(
                "`noise` applies to the sites in `data`, which is empty. A lifted site takes its "
                "noise from its own distribution, so remove `noise`."
            )
        if both := sorted(self._lift & self._data.keys()):
            raise ConstraintError(f"Sites {both} are in both `data` and `lift`. Keep one of them.")
        if both := sorted(self._bounds.keys() & (self._lift | self._data.keys())):
            raise ConstraintError(f"Sites {both} have both `bounds` and data. Keep one of them.")

    @property
    def data(self) -> dict[str, Any]:
        """A copy of the readings. For other readings, make another handler."""
        return dict(self._data)

    def __enter__(self) -> "ManifoldConstraint":
        self._seen, self._own_values = set(), {}
        super().__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        missing = sorted({*self._data, *self._lift, *self._bounds} - self._seen)
        if missing and kind is None:
            raise ConstraintError(
                f"ManifoldConstraint names {missing}, but the model has no such site. "
                f"Use one of {sorted(self._seen)}."
            )

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            carry_masks_out.of_bodies(msg, {*self._data, *self._bounds})
        if msg["type"] not in ("sample", "deterministic"):
            return
        self._seen.add(msg["name"])
        if msg["name"] in self._data:
            self._condition(msg)
        elif msg["name"] in self._lift:
            self._mark_lifted(msg)
        elif msg["name"] in self._bounds:
            self._bound(msg)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        # Outer traces have recorded the readings by now; the model goes on with its own value.
        if id(msg) in self._own_values:
            msg["value"] = self._own_values.pop(id(msg))

    def _condition(self, msg: dict[str, Any]) -> None:
        name, noise = msg["name"], self._noise.get(msg["name"])
        if msg["type"] == "deterministic":
            value, mask, plates = msg["value"], masks_inside(self, msg), ()
            self._make_sample_site(msg, True)
        elif msg["infer"].get(TAG) and not isinstance(unwrap(msg["fn"])[0], Within):
            base, mask = unwrap(msg["fn"])
            value, plates = base.loc, msg["fn"].shape()
            if noise is None and not isinstance(base, Exact):
                noise = base.scale
        else:
            raise ConstraintError(
                f"Site '{name}' is a sample site, and `data` takes only deterministic and "
                "constraint sites. Fix it with numpyro.handlers.condition, and name it in `lift`."
            )
        fn, obs = distribution(name, value, self._data[name], noise)
        outer = active_handlers()[: active_handlers().index(self)]
        around = read_enclosure(name, fn, outer, has_data=True)
        obs = _as_recorded(name, fn, obs, around._replace(masks=[mask, *around.masks]))
        fn = fn.expand(jnp.broadcast_shapes(fn.shape(), plates)).mask(mask)
        msg.update(fn=fn, value=obs, is_observed=True)

    def _bound(self, msg: dict[str, Any]) -> None:
        name = msg["name"]
        if msg["type"] != "deterministic":
            raise ConstraintError(
                f"Site '{name}' is a sample site, and `bounds` takes only deterministic ones. Call "
                "`inequality` on its value, in the model or in a function that wraps it."
            )
        fn, mask = Within.of(name, msg["value"], *self._bounds[name]), masks_inside(self, msg)
        outer = active_handlers()[: active_handlers().index(self)]
        around = read_enclosure(name, fn, outer, has_data=True)
        around._replace(masks=[mask, *around.masks]).require_fit(name, fn.shape())
        self._make_sample_site(msg, BOUNDED)
        msg.update(fn=fn.mask(mask), value=fn.loc, is_observed=True)

    def _make_sample_site(self, msg: dict[str, Any], tag: Any) -> None:
        self._own_values[id(msg)] = msg["value"]
        msg.update(args=(), kwargs={"rng_key": None, "sample_shape": ()}, scale=None)
        msg.update(type="sample", intermediates=[], infer={TAG: tag})

    def _mark_lifted(self, msg: dict[str, Any]) -> None:
        name = msg["name"]
        if msg["type"] == "deterministic" and f"{name}_unobserved" in self._seen:
            raise ConstraintError(
                f"Site '{name}' has an `obs_mask`, which adds latent sites with no prior. Leave "
                "the missing readings out with numpyro.handlers.mask instead."
            )
        if msg["type"] == "deterministic":
            raise ConstraintError(
                f"Site '{name}' is deterministic, so there is no noise to lift. Name it in `data`."
            )
        family = type(unwrap(msg["fn"])[0])
        if family not in LIFTABLE:
            raise ConstraintError(
                f"Site '{name}' is {family.__name__}, and only Normal, LogNormal and StudentT "
                "sites can be lifted. Take it out of `lift`: it still counts as a likelihood."
            )
        if msg["is_observed"]:
            msg["value"] = as_floats(name, "obs", msg["value"])
        # An unobserved site is left to `Predictive`; CoCoS refuses it.
        msg["infer"] = {**msg["infer"], TAG: "lift"}


def _frozen_bounds(bounds: Any) -> dict[str, tuple]:
    is_dict = isinstance(bounds, Mapping)
    if not is_dict or not all(isinstance(b, tuple | list) and len(b) == 2 for b in bounds.values()):
        raise ConstraintError(
            "`bounds` must be a dict from site names to pairs (lower, upper). Write None for a "
            "side that has no bound."
        )
    return {name: tuple(_frozen(name, "bounds", end) for end in bounds[name]) for name in bounds}


def _frozen(site: str, role: str, data: Any) -> Any:
    if data is None:
        if role == "data":
            raise ConstraintError(f"Site '{site}': `data` holds None. Give readings, or omit it.")
        return None
    array = as_floats(site, role, data)
    if isinstance(array, np.ndarray):
        array = copy.copy(array)
        array.flags.writeable = False
    return array
