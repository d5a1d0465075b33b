"""What a chain carries from one iteration to the next."""

from typing import NamedTuple

from jax import Array
from jax.tree_util import register_pytree_node_class

from numpyro_coarea.infer.plan import Origin, Plan, Reason
from numpyro_coarea.manifold.adaptation import AdaptState
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.schedule import JumpState
from numpyro_coarea.manifold.failures import Failure
from numpyro_coarea.manifold.polytope.billiard import Polytope
from numpyro_coarea.manifold.surface import Point


@register_pytree_node_class
class CutLatents(dict):
    """The model's own latents. The states of its cut loops go with them, out of sight."""

    def __init__(self, latents: dict[str, Array], states: Array) -> None:
        super().__init__(latents)
        self.states = states

    def tree_flatten(self) -> tuple[tuple, None]:
        return (dict(self), self.states), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> "CutLatents":
        return cls(*children)


class Statistics(NamedTuple):
    """What a chain reports, and no move depends on. Names that `NUTS` has keep their meaning.

    Attributes:
        num_steps: with jumps, it counts each as one.
        accept_prob: with jumps, that of the latest local move.
        failure: why the last trajectory ended early, as a `Failure`.
        num_solves: evaluations of the rows in the last iteration, apart from its Jacobians.
        failure_counts: iterations since warm-up by `Failure`, which thinning does not lose.
        num_stuck: how many iterations in a row the chain has not moved.
        longest_stay: the most that `num_stuck` has been since warm-up.
    """

    energy: Array
    num_steps: Array
    accept_prob: Array
    failure: Array
    num_solves: Array
    mean_accept_prob: Array
    failure_counts: Array
    num_stuck: Array
    longest_stay: Array


class CoCoSState(NamedTuple):
    """Any of these can be an `extra_field`, and so can each of the `Statistics`, by its own name.

    Attributes:
        point: after a jump its `guidance` is NaN, and only its position and potentials are its own.
            The rest is of the point at which the batch began.
        plan: what "auto" or "atlas" chose.
    """

    i: Array
    z: dict[str, Array]
    rng_key: Array
    point: Point
    rounding: Array
    adapt_state: AdaptState
    statistics: Statistics
    plan: Plan = Plan(None)
    origin: Origin = Origin(Reason.ASKED_FOR, True)
    jumps: JumpState | None = None
    atlas: Atlas | None = None  # vectorized chains share one
    polytope: Polytope | None = None  # and this too
    slope: Array | None = None  # and this, which is `Surface.slope`

    def __getattr__(self, name: str) -> Array:
        if name not in Statistics._fields:
            raise AttributeError(f"'CoCoSState' object has no attribute '{name}'")
        return getattr(self.statistics, name)

    @property
    def potential_energy(self) -> Array:
        return self.point.potential

    @property
    def half_log_det(self) -> Array:
        """log √det G, in the coordinates of the mass matrix."""
        return self.point.potential - self.point.plain_potential

    @property
    def diverging(self) -> Array:
        """Energy errors alone: the other failures are part of a correct run."""
        return self.failure == Failure.DIVERGENCE


SHARED_FIELDS = ("atlas", "polytope", "slope")  # of the state, which all chains have in common
