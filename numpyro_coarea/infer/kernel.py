"""CoCoS, the NumPyro face of the samplers in `manifold`."""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from numpyro.infer import init_to_uniform
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from numpyro_coarea._util.progress import announce, obeying_progress_bar
from numpyro_coarea._util.tracing import is_traced
from numpyro_coarea.errors import ConstraintError, ConstraintWarning, warn
from numpyro_coarea.external.meter import setting_up, spent_by
from numpyro_coarea.infer import traced
from numpyro_coarea.infer.chain.state import CoCoSState
from numpyro_coarea.infer.checks.refusals import precision_hint
from numpyro_coarea.infer.gibbs.blocks import own_values
from numpyro_coarea.infer.gibbs.starts import prepare_block
from numpyro_coarea.infer.loops import LoopGuard
from numpyro_coarea.infer.mass import parsed_dense_mass
from numpyro_coarea.infer.options import DEFAULT_DEPTH, Options
from numpyro_coarea.infer.planning.budget import Budget, predicted_budget
from numpyro_coarea.infer.planning.charting import are_charted, proposed_starts
from numpyro_coarea.infer.planning.choice import Choice
from numpyro_coarea.infer.planning.decisions import (
    Means,
    choose,
    effort_of,
    unchosen,
    with_dense_blocks,
    with_slope,
)
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.sampler import FIELDS, Sampler
from numpyro_coarea.infer.search import chain_starts
from numpyro_coarea.infer.search.starts import FIXED_KEY, flat_params, words_of
from numpyro_coarea.infer.warm_start import WarmStart
from numpyro_coarea.manifold.surface import AnyArray, Surface
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program
from numpyro_coarea.model.sides import UPPER_END

FROZEN_AFTER = 100  # iterations without a move
_REBUILT = "_prepared", "_choices", "_loops", "_budget", "_priced"  # after unpickling


class CoCoS(MCMCKernel):
    """A kernel for NumPyro's `MCMC` that samples where a model's constraints hold.

    It includes the co-area factor, finds initial values and chooses its moves. It supports
    `warmup`, `post_warmup_state`, thinning, `jit_model_args`, an outer `jit`, pickling and `Gibbs`.

    Args:
        model: a NumPyro model with at least one constraint or inequality.
        proposal: "auto" chooses between jumps through an atlas, reflections in a polytope and local
            moves alone, and which noisy sites to lift. It adds a step among the roots of small
            groups of latents, if they have several. "atlas" always jumps. "nuts", "hmc" and
            "random_walk" are local moves, with every noisy site lifted.
        step_size: the first step size, or the only one if it is not adapted.
        inverse_mass_matrix: the first diagonal, over the unconstrained latents in the order of
            their sorted names, or a dict of diagonals by tuples of names. For a dense block it may
            be a matrix. By default it is taken from the prior.
        dense_mass: True for a dense mass matrix, or a list of tuples of site names, each a dense
            block. False keeps it diagonal. By default "auto" makes one block of a few small sites,
            unless it jumps.
        adapt_step_size: whether warm-up tunes the step size.
        adapt_mass_matrix: whether warm-up tunes the mass matrix.
        target_accept_prob: by default 0.8 for "nuts", 0.9 for "hmc" and 0.35 for "random_walk".
        trajectory_length: the mean length of an "hmc" trajectory, in units of the adapted scales.
            By default 1.6.
        num_steps: a fixed number of steps for "hmc", in place of a jittered length. Their size is
            then drawn from 0.6 to 1 times the step size, so that no trajectory keeps returning to
            its start.
        max_tree_depth: the most doublings that "nuts" may make. Unless it is given, trees also stop
            at a quarter turn where warm-up has shown that to be enough.
        init_strategy: where chains begin. Any but the default is only projected.
        forward_mode_differentiation: try forward mode first. It is found anyway when it is needed.
        init_from: the result of `laplace`, or a finished or loaded `MCMC` or `CoCoSMC`, with the
            same latent sites. The prior, the data and the readings may have changed. Set-up keeps
            what still fits of its charts and tuning, and searches for modes as widely as ever.
        progress_bar: whether a long set-up shows its progress. `MCMC` has its own for the chains.

    Raises:
        ConstraintError: if an option is out of range. `mcmc.run` raises it for a model that cannot
            be sampled, naming the site, the cause and a next step.

    Examples:
        >>> def model(total):
        ...     x = numpyro.sample("x", dist.Normal().expand([3]))
        ...     constraint("total", x.sum(), obs=total)
        >>> mcmc = MCMC(CoCoS(model), num_warmup=100, num_samples=200, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), 3.0)
        >>> np.allclose(mcmc.get_samples()["x"].sum(axis=1), 3)
        True
        >>> again = MCMC(CoCoS(model, init_from=mcmc), num_warmup=20, num_samples=200)
        >>> again.run(jax.random.key(1), 3.3)
    """

    _is_block = False  # of `Gibbs`
    _init_params: Any = None  # of the latest set-up, which a stored run must begin from again
    _prepared: Prepared | None
    _warm_start: WarmStart | None = None
    progress_bar = True
    _budget: Budget | None = None
    _priced: int | None = None  # the `num_warmup` of that, so that chains show it once

    def __init__(
        self,
        model: Callable,
        *,
        proposal: Literal["auto", "atlas", "nuts", "hmc", "random_walk"] = "auto",
        step_size: float = 1.0,
        inverse_mass_matrix: Any = None,
        dense_mass: bool | Sequence[Sequence[str]] | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        target_accept_prob: float | None = None,
        trajectory_length: float | None = None,
        num_steps: int | None = None,
        max_tree_depth: int = DEFAULT_DEPTH,
        init_strategy: Callable = init_to_uniform,
        forward_mode_differentiation: bool = False,
        init_from: Any = None,
        progress_bar: bool = True,
    ) -> None:
        self._model = BoundModel.of(model).fn
        is_given = max_tree_depth is not DEFAULT_DEPTH
        self._options = Options(
            proposal=proposal,
            step_size=step_size,
            inverse_mass_matrix=inverse_mass_matrix,
            adapt_step_size=adapt_step_size,
            adapt_mass_matrix=adapt_mass_matrix,
            target_accept_prob=target_accept_prob,
            trajectory_length=trajectory_length,
            num_steps=num_steps,
            max_tree_depth=max_tree_depth if is_given else int(DEFAULT_DEPTH),
            may_stop_early=not is_given,
            dense_mass=parsed_dense_mass(dense_mass),
            may_cut=proposal != "atlas",
        )
        self._init_strategy = init_strategy
        self._prefer_forward = forward_mode_differentiation
        has_trees = proposal not in ("hmc", "random_walk")
        self._max_tree_depth = int(max_tree_depth) if has_trees else None  # ArviZ reads it
        self.progress_bar = bool(progress_bar)
        self._reset()
        if init_from is not None:
            self._warm_start = WarmStart.of(init_from)
            if hasattr(init_from, "_prepared_for"):  # `laplace` may have paid for the checks
                self._prepared = init_from._prepared_for(self._request((), None))

    @property
    def model(self) -> Callable:
        return self._model

    @property
    def budget(self) -> Budget | None:
        """What the latest set-up asked of a solver outside JAX, and what the draws should ask.

        Returns:
            A `Budget`. None before `mcmc.warmup` or `mcmc.run`, and for a model all in JAX.

        Examples:
            >>> mcmc.sampler.budget is None
            True
        """
        return self._budget

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return FIELDS

    @obeying_progress_bar
    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> CoCoSState:
        batch, began = () if is_prng_key(rng_key) else (len(rng_key),), time.monotonic()
        request = self._request(model_args, model_kwargs)
        if self._is_block:  # `Gibbs` passes draws of the prior, which are no start
            prepared, init_params = prepare_block(request, init_params or (), self._prepare), None
        else:
            first = jax.tree.map(lambda leaf: leaf[0], init_params) if batch else init_params
            prepared = self._prepare(replace(request, init_params=first))
        self._loops.check(request.model, prepared)
        before = spent_by(prepared.solvers)
        given = flat_params(prepared.table.own, init_params, batch)
        is_free = given is None and prepared.search.is_default
        is_searched = is_free or not (
            is_traced(prepared.start) or prepared.evaluator.traits.may_hang
        )
        with setting_up(prepared.solvers):
            choice = self._choice(prepared, num_warmup, is_searched)
            choice = choice._replace(is_tuned=choice.is_tuned and is_free)
            if choice.plan.is_billiard and is_free:  # one basin, and this is its centre
                positions = np.tile(prepared.start, (*batch, 1))
            elif choice.is_tuned and choice.starts is None:
                choice, positions = self._proposed_starts(prepared, choice, rng_key)
            else:
                positions = self._starts(prepared, choice, rng_key, given, is_free)
        if choice.plan.is_low_budget and not (is_free or are_charted(choice, prepared, positions)):
            choice = choice.for_any_start()
        if self._warm_start and not is_traced(prepared.start):
            choice = self._warm_start.tuned(choice, prepared, self._options)
        if prepared.solvers and not is_traced(prepared.start) and self._priced != num_warmup:
            spent = prepared.spent + spent_by(prepared.solvers) - before
            self._budget, self._priced = predicted_budget(spent, choice, num_warmup), num_warmup
            announce(str(self._budget), time.monotonic() - began)
        sampler = Sampler(prepared, self._options, self._surface)
        return sampler.first_state(choice, positions, rng_key, num_warmup, is_searched=is_searched)

    def sample(self, state: CoCoSState, model_args: tuple, model_kwargs: dict | None) -> CoCoSState:
        sampler, program = self._resumed(state, model_args, model_kwargs)
        return sampler.stepper(state, program)(state)

    def refresh(
        self, state: CoCoSState, model_args: tuple, model_kwargs: dict | None
    ) -> CoCoSState:
        """The state, once another block of `Gibbs` has moved."""
        sampler, program = self._resumed(state, model_args, model_kwargs)
        return sampler.refreshed(state, program)

    def wrap_model(self, wrapper: Callable[[Callable], Callable]) -> "CoCoS":
        """A copy on `wrapper(model)`, to be a block of `Gibbs`."""
        block = copy.copy(self)
        block._model, block._is_block = wrapper(self._model), True
        block._options = replace(self._options, may_cut=False)
        if self._options.proposal == "atlas":
            raise ConstraintError(
                "Charts fit one posterior, and other blocks of Gibbs keep changing it. Use "
                "proposal='auto'."
            )
        if self._warm_start:
            raise ConstraintError(
                "`init_from` cannot serve a block of Gibbs, whose posterior the other blocks keep "
                "changing. Leave it out."
            )
        return block

    def get_constrain_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        return partial(own_values, self._request(model_args, model_kwargs).model)

    def postprocess_fn(self, model_args: tuple, model_kwargs: dict | None) -> Callable:
        model = self._request(model_args, model_kwargs).model

        def constrain(z: dict[str, Array]) -> dict[str, Array]:
            if (prepared := self._prepared) is None:
                return model.constrain(z)
            other = None if model.identity == prepared.model.identity else model
            return Sampler(prepared, self._options).constrainer(z, other)(z)

        return constrain

    def get_diagnostics_str(self, state: CoCoSState) -> str:
        shown = state.num_steps, state.adapt_state.step_size, state.mean_accept_prob
        # This runs at every iteration, and `jax.device_get` would cost more than a small step.
        steps, size, accepted, stuck = map(np.asarray, (*shown, state.num_stuck))
        if stuck == FROZEN_AFTER:
            warn(
                f"A CoCoS chain has not moved for {stuck} iterations. Call "
                f"numpyro_coarea.diagnose(mcmc) for the cause.{precision_hint(size.dtype)}"
            )
        text = f"{steps} steps of size {size:.2e}. acc. prob={accepted:.2f}"
        solvers = self._prepared.solvers if self._prepared else ()
        return ". ".join([text, *(str(solver.calls) for solver in solvers)])

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in _REBUILT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset()

    def _reset(self) -> None:
        self._prepared = None
        self._choices: dict[tuple, Choice] = {}  # for it, by the arguments of `choose`
        self._loops = LoopGuard(self)
        self._budget = self._priced = None

    def _restore(self, init_params: Any) -> None:
        """For a stored run, which must not get the set-up of whatever this kernel ran last."""
        self._init_params, self._prepared = init_params, None

    def _request(self, args: tuple, kwargs: dict | None) -> Request:
        return Request(
            BoundModel.of(self._model, tuple(args), kwargs).as_sampled(),
            self._init_strategy,
            prefer_forward=self._prefer_forward,
            dense_mass=self._options.dense_mass,
            may_cut=self._options.may_cut,
            reads_linear=not self._is_block,
        )

    @obeying_progress_bar
    def _prepare(self, request: Request) -> Prepared:
        last, self._prepared, prepared = self._prepared, None, None
        start = None if is_traced(request.init_params) else request.init_params
        if not is_traced(request.model.leaves):
            # The chains' keys may be traced, though their data are not. But the model may also
            # close over traced data.
            with suppress(jax.errors.UnexpectedTracerError), jax.core.eval_context():
                own, made = replace(request, init_params=start), partial(prepare, last=last)
                prepared = self._warm_start.prepared(own, made) if self._warm_start else made(own)
                self._init_params = prepared.request.init_params
        self._prepared = prepared or traced.prepare(request)
        if self._prepared is not last:
            self._choices, self._priced = {}, None
        return self._prepared

    def _sampler(
        self, args: tuple, kwargs: dict | None, state: CoCoSState | None = None
    ) -> Sampler:
        """That of a finished run. It is prepared again, quietly, if the run was stored."""
        request, prepared = self._request(args, kwargs), self._prepared
        if prepared is None or prepared.model.identity != request.model.identity:
            prepared = self._prepare_again(request)
        return Sampler(self._as_stored(prepared, request, state), self._options, self._surface)

    def _prepare_again(self, request: Request) -> Prepared:
        with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
            return self._prepare(replace(request, init_params=self._init_params))

    def _as_stored(
        self, prepared: Prepared, request: Request, state: CoCoSState | None
    ) -> Prepared:
        """A chain that an earlier release stored has one slack for every range."""
        table = prepared.table
        num_split = sum(site.size for site in table.lifted if site.name.endswith(UPPER_END))
        if state is None or not num_split:
            return prepared
        num_rows = table.num_rows - sum(
            s.size for s in table.lifted if s.name in state.plan.unlifted
        )
        is_whole = state.rounding.shape[-1] == num_rows - num_split
        return self._prepare_again(replace(request, splits_ranges=False)) if is_whole else prepared

    def _surface(self, prepared: Prepared) -> Surface:
        """The law to sample. The baselines change it."""
        return prepared.surface

    def _choice(self, prepared: Prepared, num_warmup: int, is_searched: bool) -> Choice:
        options = self._options
        if is_traced(prepared.start):
            guess = traced.choose(prepared, options, is_searched)
            return with_dense_blocks(guess, prepared, options, num_warmup=0)
        with jax.core.eval_context():
            warm, effort = self._warm_start, effort_of(prepared, num_warmup)
            length = np.inf if warm else num_warmup  # an earlier fit makes up for a short warm-up
            if (choice := unchosen(prepared, options, length, self._is_block)) is None:
                if (key := (is_searched, effort)) not in self._choices:
                    means = Means(effort, warm.precedent if warm else None)
                    self._choices[key] = choose(prepared, options, is_searched, means)
                choice = self._choices[key]
            choice = with_slope(choice, prepared, options, self._is_block)
            return with_dense_blocks(choice, prepared, options, num_warmup)

    def _starts(
        self, prepared: Prepared, choice: Choice, keys: Array, given: Any, is_free: bool
    ) -> AnyArray:
        """In basins that are drawn by their mass, or else from a search of each chain's own."""
        mode_search, words, weighted = prepared.mode_search, words_of(keys), None
        inputs = words.reshape(-1, 2), None if given is None else given.reshape(-1, given.shape[-1])
        if is_free and choice.plan.is_low_budget:  # its warm-up is too short to come from afar
            weighted = choice.starts, np.ones(len(choice.starts))
        elif is_free and not is_traced(prepared.start):
            with jax.core.eval_context():
                weighted = mode_search.weighted_starts(
                    self._options.is_chosen, among_roots=choice.plan.among_roots
                )
        if weighted:
            positions = chain_starts.drawn_by_mass(inputs[0], *weighted)
        elif is_traced((inputs, prepared.start)):
            positions = chain_starts.searched_once(mode_search, *inputs)
        else:
            positions = chain_starts.searched(mode_search, *inputs)
        return positions.reshape(*words.shape[:-1], -1)

    def _proposed_starts(
        self, prepared: Prepared, choice: Choice, keys: Array
    ) -> tuple[Choice, AnyArray]:
        """A chain that skips warm-up must begin at a draw of its own."""
        words = words_of(keys)
        if is_traced(words):  # as parallel chains' are. They share a draw, and then warm up.
            own, choice = FIXED_KEY[None], choice._replace(is_tuned=False)
        else:
            own = words.reshape(-1, 2)
        if (starts := proposed_starts(prepared, choice, own)) is None:
            choice = choice.for_any_start()
            return choice, self._starts(prepared, choice, keys, None, is_free=True)
        starts = np.broadcast_to(starts, (words.size // 2, starts.shape[1]))
        return choice, starts.reshape(*words.shape[:-1], -1)

    def _resumed(
        self, state: CoCoSState, args: tuple, kwargs: dict | None
    ) -> tuple[Sampler, Program | None]:
        """And the model on these arguments, if they are traced or are a block's of the moment."""
        request, prepared = self._request(args, kwargs), self._prepared
        if prepared is None:
            raise ConstraintError("CoCoS.sample was called before `init`. Run it through MCMC.")
        model, marks = request.model, list(map(is_traced, request.model.leaves))
        if model.identity != prepared.model.identity and not (self._is_block or any(marks)):
            prepared = self._prepare(request)  # its structure may be another
        prepared = self._as_stored(prepared, request, state)
        sampler = Sampler(prepared, self._options, self._surface)
        is_other = model.identity != prepared.model.identity
        program = sampler.program_for(state, model) if is_other else None
        self._loops.note(model, marks, prepared, program, state.plan.among_roots)
        return sampler, program
