"""Long series and correlated latents: how the cost grows, and the rate beside NUTS."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer import MCMC, NUTS, init_to_value

from benchmarks.speed.rates import Measurement, Run, Timer, in_a_new_process, peak_memory
from examples import hidden_diffusion as diffusion
from numpyro_coarea import CoCoS, constraint

_NOISE = 0.01
_MONTHS = np.repeat(np.arange(36), [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] * 3)


def series(seeds: Sequence[int]) -> Iterator[Measurement]:
    """The FitzHugh–Nagumo diffusion as it lengthens, and two priors that a diagonal cannot fit."""
    short, long = (in_a_new_process(_costs, length, seeds) for length in (100, 1000))
    work = "Diffusion, 100 to 1,000 exact readings"
    yield Measurement(work, "milliseconds a step, at the larger", 1000 * long["step"])
    yield Measurement(work, "steps a draw, at the larger", long["steps"])
    yield Measurement(work, "seconds of start-up, at the larger", long["start"])
    for name, what in (("step", "a step"), ("draw", "an effective draw"), ("start", "start-up")):
        yield Measurement(work, f"growth of the time for {what}", long[name] / short[name])

    work = "Diffusion, 10,000 exact readings"
    seconds, ess, peak = in_a_new_process(_whole_run, 10_000)
    yield Measurement(work, "seconds for 150 + 300 iterations, with start-up", [seconds])
    yield Measurement(work, "effective draws", [ess])
    yield Measurement(work, "peak memory of the process, GB", [peak / 1e9])

    totals = np.bincount(
        _MONTHS, np.exp(3 + 0.05 * np.random.default_rng(0).normal(size=1095).cumsum())
    )
    for work, kernel, data in (
        ("1,095 daily values, 36 exact totals", CoCoS(daily_values), totals),
        ("Ten latents with correlation 0.999", CoCoS(correlated), 0.01),
        (
            "The same, `nuts` with `dense_mass`",
            CoCoS(correlated, proposal="nuts", dense_mass=True),
            0.01,
        ),
    ):
        timer = Timer(kernel, (data,))
        shares = [timer.run(seed, 2).ess / (2 * timer.chunk) for seed in seeds]
        yield Measurement(work, "effective draws for each draw", shares)


def noisy_series(seeds: Sequence[int]) -> Iterator[Measurement]:
    """The diffusion at 1,000 readings with noise 0.01, beside NUTS in both parametrisations."""
    y = diffusion.simulate(1000)[0] + _NOISE * np.random.default_rng(1).normal(size=1000)
    work, args = f"Diffusion, 1,000 readings with noise {_NOISE}", (y, _NOISE)
    timer = Timer(kernel := CoCoS(diffusion.model), args, chunk=250)
    ours = np.array([_of_parameters(timer.run(seed, 2)).rate for seed in seeds])
    yield Measurement(work, "effective draws per second", ours)
    # NUTS is given one of our draws as its start: from its own, the path blows up.
    start = kernel.postprocess_fn(args, {})(timer.state.z)
    start["w"] = lax.scan(lambda x, v: diffusion.step(start, x, v), start["x0"], start["v"])[1][
        :, 1
    ]
    for name, model in (("the same model", diffusion.model), ("the states", _states_as_latents)):
        timer = Timer(NUTS(model, init_strategy=init_to_value(values=start)), args, chunk=250)
        runs = [_of_parameters(timer.run(seed, 1)) for seed in seeds]
        yield Measurement(work, f"NUTS on {name}: effective draws of 250", [r.ess for r in runs])
        yield Measurement(work, f"× NUTS on {name}", ours / [run.rate for run in runs])


def daily_values(totals: Array) -> None:
    level = numpyro.sample("level", dist.Normal(3, 1))
    scale = numpyro.sample("scale", dist.LogNormal(-3, 0.5))
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(scale, len(_MONTHS)))
    constraint("totals", jax.ops.segment_sum(jnp.exp(level + walk), _MONTHS, 36), obs=totals)


def correlated(gap: float) -> None:
    x = numpyro.sample("x", dist.MultivariateNormal(0.0, 0.999 + 0.001 * jnp.eye(10)))
    constraint("gap", x[0] - x[1], obs=gap)


def _states_as_latents(y: Array, noise: float) -> None:
    """The voltage has no shock of its own, so only the recovery current can be a latent."""
    p = {name: numpyro.sample(name, prior) for name, prior in diffusion.PRIORS.items()}
    first = numpyro.sample("x0", dist.Normal(0, 0.5).expand([2]))
    w = numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (5 * len(y),)))

    def step(state: Array, w: Array) -> tuple[Array, Array]:
        mean, _ = diffusion.step(p, state, 0.0)
        return mean.at[1].set(w), mean

    _, means = lax.scan(step, first, w)
    numpyro.factor("steps", dist.Normal(means[:, 1], p["sigma"] * diffusion.DT**0.5).log_prob(w))
    constraint("voltage", means[4::5, 0], obs=y, noise=noise)


def _costs(length: int, seeds: Sequence[int]) -> dict[str, Any]:
    timer = Timer(CoCoS(diffusion.model), (diffusion.simulate(length)[0],), chunk=250)
    runs = [_of_parameters(timer.run(seed, 2)) for seed in seeds]
    return {
        "step": np.array([run.seconds / run.num_steps for run in runs]),
        "steps": np.array([run.num_steps / run.draws.shape[1] for run in runs]),
        "draw": np.array([1 / run.rate for run in runs]),
        "start": np.array([runs[0].start_seconds]),
    }


def _whole_run(length: int) -> tuple[float, float, int]:
    began = time.process_time()
    mcmc = MCMC(CoCoS(diffusion.model), num_warmup=150, num_samples=300)
    mcmc.run(jax.random.key(0), diffusion.simulate(length)[0])
    draws = np.stack([mcmc.get_samples()[name] for name in diffusion.PRIORS], axis=-1)
    return time.process_time() - began, Run(draws[None], 0).ess, peak_memory()


def _of_parameters(run: Run) -> Run:
    """Their names come first in the alphabet."""
    return run._replace(draws=run.draws[..., : len(diffusion.PRIORS)])
