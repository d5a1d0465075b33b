"""A run of `Gibbs` in which CoCoS is a block, read as its diagnosis needs it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_coarea.diagnostics.findings import Finding
from numpyro_coarea.diagnostics.replay import Replay, replay
from numpyro_coarea.errors import ConstraintWarning
from numpyro_coarea.infer.gibbs.blocks import BY_EVIDENCE, entering_sites, with_values
from numpyro_coarea.infer.gibbs.switches import Joint, Switches
from numpyro_coarea.infer.gibbs.traps import TRAPPED, Traps
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.prepare.preparation import prepare
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.run import Run
from numpyro_coarea.model.table import Site


def path_to_block(kernel: Any) -> tuple[int, ...] | None:
    """The places of the first CoCoS block, through any `Gibbs` inside another."""
    for place, (block, _) in enumerate(getattr(kernel, "blocks", ())):
        if (path := () if isinstance(block, CoCoS) else path_to_block(block)) is not None:
            return place, *path
    return None


@dataclass(frozen=True, eq=False)
class Block:
    """`state` is the block's last of each chain, in NumPy."""

    run: Run
    kernel: CoCoS
    state: Any

    @classmethod
    def of(cls, run: Run, path: tuple[int, ...]) -> "Block":
        kernel, state = run.kernel, run.state
        for place in path:
            kernel, state = kernel.blocks[place][0], state.block_states[place]  # type: ignore[attr-defined]
        return cls(run, kernel, jax.device_get(state._replace(rng_key=None)))  # type: ignore[arg-type]

    @cached_property
    def others(self) -> dict[str, np.ndarray]:
        """The draws of the other blocks' sites."""
        names = sorted(self.run.state.z.keys() - self.state.z.keys())
        return {name: np.asarray(self.run.samples[name]) for name in names}

    @cached_property
    def prepared(self) -> Prepared:
        """Given those sites at the last draw."""
        request = self.kernel._request(self.run.args, self.run.kwargs)
        last = {name: jax.numpy.asarray(each[-1, -1]) for name, each in self.others.items()}
        model = with_values(request.model, last)
        with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
            return prepare(replace(request, model=model, is_dense=bool(entering_sites(model, ()))))

    @cached_property
    def draws(self) -> Replay:
        return replay(self.prepared, self.run.samples, tuple(self.others))

    @property
    def with_others(self) -> Replay:
        """With the other blocks' draws, as they are, after the latents."""
        sites = tuple(Site(name, each.shape[2:]) for name, each in self.others.items())
        columns = [each.reshape(*each.shape[:2], -1) for each in self.others.values()]
        table, latents = self.draws.table, np.concatenate([self.draws.latents, *columns], axis=2)
        return replace(
            self.draws, table=replace(table, latents=table.latents + sites), latents=latents
        )

    def trapped(self) -> list[Finding]:
        if (switches := Switches.of(self.prepared.model, self.others)) is None:
            return []
        values, traps = switches.flatten(self.others), Traps(switches, self.prepared)
        last = Joint(values[-1, -1], self.draws.latents[-1, -1].astype(self.prepared.start.dtype))
        # Each half of it has draws of every chain.
        own = traps.explore(last)._replace(path=np.concatenate(values.swapaxes(0, 1)), end=last)
        message = traps.found(own, traps.restarts(last))
        return [Finding("discrete", message, BY_EVIDENCE, effect=TRAPPED)] if message else []
