"""What planning hands to the chains."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_coarea.infer.plan import Plan, Reason
from numpyro_coarea.manifold.atlas.charts import Atlas
from numpyro_coarea.manifold.atlas.schedule import first_stride
from numpyro_coarea.manifold.surface import AnyArray


class Choice(NamedTuple):
    """A plan, with the numbers that its chains begin from."""

    plan: Plan
    scale: AnyArray  # of the latents
    reason: Reason = Reason.ASKED_FOR
    cost: float = np.nan  # of an effective draw, in solves
    atlas: Atlas | None = None
    batch_size: int = 0
    inefficiency: float = np.nan  # proposals for an effective draw
    num_basins: int = 1
    correlation: float = 0.0  # of autoregressive jumps
    slope: AnyArray = None  # as in `Surface`
    starts: AnyArray = None  # draws of the charts, as positions on the prepared surface
    proposal: np.ndarray | None = None  # the solves and adjoints that one asks of solvers
    step_size: float | None = None  # an earlier run's, which goes with the `scale`
    is_tuned: bool = False  # whether that run vouches for the charts, so that warm-up may idle

    def for_any_start(self) -> "Choice":
        """On a low budget there are too few local moves to come from where no chart reaches."""
        if not self.plan.is_low_budget:
            return self
        plan = replace(self.plan, is_low_budget=False, has_short_moves=False)
        return self._replace(plan=plan, is_tuned=False)

    @property
    def is_folded_field(self) -> bool:
        """Whether charts of low rank were refitted, as they are only about a fold."""
        return self.atlas is not None and self.atlas.is_refitted and not self.atlas.is_plain

    @property
    def stride(self) -> int:
        size, plan = self.batch_size, self.plan
        return size and first_stride(size, self.inefficiency, is_low_budget=plan.is_low_budget)
