"""Markov transitions that leave the co-area law invariant: key and point in, point and info out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from numpyro_coarea._util.deferred import blackjax
from numpyro_coarea._util.noise import normals_and_uniforms
from numpyro_coarea._util.trees import choose
from numpyro_coarea.manifold.failures import DIVERGENCE_THRESHOLD, Failure, first_failure
from numpyro_coarea.manifold.integrator import Step, check_return, position_step, rattle
from numpyro_coarea.manifold.jacobian.factors import inner
from numpyro_coarea.manifold.surface import Point, Surface

_MAX_HMC_STEPS = 1024


class Tuning(NamedTuple):
    step_size: Array
    long_enough: Array | float = jnp.inf  # NUTS stops doubling at this length, turned or not


class Info(NamedTuple):
    """What happened in one transition."""

    acceptance_rate: Array
    step_quality: Array  # the part of the acceptance rate that a smaller step would improve
    energy: Array
    failure: Array
    num_steps: Array
    num_solves: Array  # of the rows alone; each step also takes one Jacobian
    momentum: Array  # as drawn

    @classmethod
    def blank(cls, point: Point) -> "Info":
        zero, count = jnp.zeros_like(point.potential), jnp.int32(0)
        return cls(zero, zero, zero, count, count, count, jnp.zeros_like(point.position))


class Noise(NamedTuple):
    """All that is random in one transition."""

    normals: Array
    uniforms: Array


class Transition(ABC):
    target_acceptance: ClassVar[float]
    with_force: ClassVar[bool]

    def __call__(
        self, key: Array, surface: Surface, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        return self.move(self.draw(key, point), surface, point, tuning, jnp.bool_(False))

    def draw(self, key: Array, point: Point) -> Noise:
        return Noise(*normals_and_uniforms(key, len(point.position), 2, point.position.dtype))

    @abstractmethod
    def move(
        self, noise: Noise, surface: Surface, point: Point, tuning: Tuning, only_evaluate: Array
    ) -> tuple[Point, Info]:
        """With `only_evaluate`, the point is evaluated afresh where it is, and the info is void."""


@dataclass(frozen=True)
class NoUTurn(Transition):
    """BlackJAX's tree builder on RATTLE. A failed step discards its half of the tree.

    Among thousands of coordinates of one period, a doubling may pass from under half a turn to
    over a whole one, and the next ones may too. `stops_at_return` ends such a tree.
    """

    max_tree_depth: int = 10
    split: bool = False
    stops_at_return: bool = False
    target_acceptance: ClassVar[float] = 0.8
    with_force: ClassVar[bool] = True

    def move(
        self, noise: Noise, surface: Surface, point: Point, tuning: Tuning, only_evaluate: Array
    ) -> tuple[Point, Info]:
        momentum = _momentum(noise, point, only_evaluate)
        words = jnp.uint32(noise.uniforms * 2.0**32)
        tree_key = jax.random.wrap_key_data(words, impl="threefry2x32")
        # The builder copies its states leaf by leaf, so one leaf is much cheaper than a dozen.
        packed, unpack = ravel_pytree(point)

        def integrate(leaf: _Leaf, step_size: Array) -> _Leaf:
            here, moving = unpack(leaf.packed), leaf.momentum[:-1]
            step = rattle(surface, here, moving, step_size, split=self.split)
            quality, num_solves, _ = leaf.tally
            tally = [
                quality + _quality(point, momentum, step),
                num_solves + step.num_solves,
                step.failure,
            ]
            return _Leaf(
                momentum=jnp.append(jnp.where(step.failure == Failure.NONE, step.momentum, 0), 1),
                logdensity=jnp.where(step.failure == Failure.NONE, -step.point.potential, -jnp.inf),
                packed=ravel_pytree(step.point)[0],
                tally=jnp.array(tally, momentum.dtype),
            )

        def kinetic_energy(momentum: Array, position: Array | None = None) -> Array:
            return _kinetic_energy(momentum[:-1])

        def should_stop(left: Array, right: Array, total: Array) -> Array:
            span = (total - (left + right) / 2)[:-1]
            has_turned = (inner(left[:-1], span) <= 0) | (inner(right[:-1], span) <= 0)
            if self.stops_at_return:
                speed = inner(left[:-1], left[:-1]) + inner(right[:-1], right[:-1])
                is_near = 32 * inner(span, span) < (total[-1] - 1) ** 2 * speed
                has_turned |= is_near & (8 * inner(left[:-1], right[:-1]) > speed)
            return has_turned | ((total[-1] - 1) * tuning.step_size >= tuning.long_enough)

        propose = blackjax().mcmc.nuts.iterative_nuts_proposal(
            integrate, kinetic_energy, should_stop, self.max_tree_depth, DIVERGENCE_THRESHOLD
        )
        no_tally = jnp.zeros(3, momentum.dtype)
        root = _Leaf(jnp.append(momentum, 1), -point.potential, packed, no_tally)
        chosen, tree = propose(tree_key, root, tuning.step_size)
        # The two ends hold the tallies of their own sides, and at most one of them has failed.
        left, right = tree.trajectory_leftmost_state, tree.trajectory_rightmost_state
        tally = left.tally + right.tally
        failed = jnp.where(left.tally[2] == Failure.NONE, right.packed, left.packed)
        return unpack(jnp.where(only_evaluate, failed, chosen.packed)), Info(
            acceptance_rate=tree.acceptance_rate,
            step_quality=tally[0] / tree.num_integration_steps,
            energy=tree.energy,
            failure=first_failure(jnp.int32(tally[2]), (~tree.is_divergent, Failure.DIVERGENCE)),
            num_steps=jnp.int32(tree.num_integration_steps),
            num_solves=jnp.int32(tally[1]),
            momentum=momentum,
        )


@dataclass(frozen=True)
class Hamiltonian(Transition):
    """Static HMC. The length is jittered about `trajectory_length`, unless `num_steps` is set.

    Then the step is jittered instead, down to `shortest` of its size: on a Gaussian a fixed
    length may be a whole number of turns, and so go nowhere.

    Chains mapped along `axis_name` share the jitter, so that none waits for another.
    """

    trajectory_length: float = 1.6
    num_steps: int | None = None
    split: bool = False
    axis_name: str | None = None
    shortest: float = 0.6
    target_acceptance: ClassVar[float] = 0.9
    with_force: ClassVar[bool] = True

    def move(
        self, noise: Noise, surface: Surface, point: Point, tuning: Tuning, only_evaluate: Array
    ) -> tuple[Point, Info]:
        step_size = tuning.step_size
        momentum, (jitter, threshold) = _momentum(noise, point, only_evaluate), noise.uniforms
        if self.axis_name is not None:
            jitter = lax.psum(jitter * (lax.axis_index(self.axis_name) == 0), self.axis_name)
        wanted = jnp.ceil((0.5 + jitter) * self.trajectory_length / step_size - 0.25)
        num_steps = self.num_steps or jnp.clip(wanted, 1, _MAX_HMC_STEPS)
        if self.num_steps is not None and self.num_steps > 1:
            step_size *= 1 - (1 - self.shortest) * jitter
        start_energy = point.potential + _kinetic_energy(momentum)

        def is_running(state: tuple[Step, Array, Array]) -> Array:
            step, count, _ = state
            return (count < num_steps) & (step.failure == Failure.NONE)

        def advance(state: tuple[Step, Array, Array]) -> tuple[Step, Array, Array]:
            last, count, quality = state
            step = rattle(surface, last.point, last.momentum, step_size, split=self.split)
            step = step._replace(num_solves=last.num_solves + step.num_solves)
            return step, count + 1, quality + _quality(point, momentum, step)

        start = Step(point, momentum, jnp.int32(Failure.NONE), jnp.int32(0))
        end, count, quality = lax.while_loop(
            is_running, advance, (start, jnp.int32(0), jnp.zeros_like(start_energy))
        )
        end_energy = end.point.potential + _kinetic_energy(end.momentum)
        error = end_energy - start_energy
        failure = first_failure(end.failure, (error < DIVERGENCE_THRESHOLD, Failure.DIVERGENCE))
        acceptance = accept_probability(error, failure)
        accept = threshold < acceptance
        energy = jnp.where(accept, end_energy, start_energy)
        info = Info(acceptance, quality / count, energy, failure, count, end.num_solves, momentum)
        return choose(accept | only_evaluate, end.point, point), info


@dataclass(frozen=True)
class RandomWalk(Transition):
    """Algorithm 1 of the co-area paper (Zappa, Holmes-Cerfon and Goodman, 2018). No gradients."""

    target_acceptance: ClassVar[float] = 0.35
    with_force: ClassVar[bool] = False

    def move(
        self, noise: Noise, surface: Surface, point: Point, tuning: Tuning, only_evaluate: Array
    ) -> tuple[Point, Info]:
        step_size = tuning.step_size
        momentum, threshold = _momentum(noise, point, only_evaluate), noise.uniforms[0]
        there = position_step(surface, point, step_size * momentum, step_size, with_force=False)
        start_energy = point.potential + _kinetic_energy(momentum)
        end_energy = there.point.potential + _kinetic_energy(there.move_back / step_size)
        passes = threshold < accept_probability(end_energy - start_energy, there.failure)
        # A move needs both tests, so the cheap one goes first.
        there = check_return(surface, point, there, step_size, skip=~passes)
        accept = passes & (there.failure == Failure.NONE)
        acceptance = accept_probability(end_energy - start_energy, there.failure)
        energy = jnp.where(accept, end_energy, start_energy)
        info = Info(
            acceptance, acceptance, energy, there.failure, jnp.int32(1), there.num_solves, momentum
        )
        return choose(accept | only_evaluate, there.point, point), info


class _Leaf(NamedTuple):
    momentum: Array  # and then a one, so that the builder's sum of momenta counts the states
    logdensity: Array
    packed: Array
    tally: Array  # step quality and solves, summed from the root; the failure

    @property
    def position(self) -> Array:
        """BlackJAX reads only its shape."""
        return self.momentum


def _momentum(noise: Noise, point: Point, only_evaluate: Array) -> Array:
    """A step of NaN fails before any solve, and a failed step evaluates the point it began at."""
    return jnp.where(only_evaluate, jnp.nan, point.factor.tangent(noise.normals))


def _kinetic_energy(momentum: Array) -> Array:
    return inner(momentum, momentum) / 2


def accept_probability(energy_error: Array, failure: Array) -> Array:
    is_valid = (failure == Failure.NONE) & ~jnp.isnan(energy_error)
    return jnp.where(is_valid, jnp.exp(-jnp.maximum(energy_error, 0)), 0)


def _quality(origin: Point, momentum: Array, step: Step) -> Array:
    """Acceptance under the guidance: what the force omits does not shrink with the step."""
    gained = _kinetic_energy(step.momentum) - _kinetic_energy(momentum)
    return accept_probability(step.point.guidance - origin.guidance + gained, step.failure)
