"""What is to be sampled, and the user's wishes about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpyro.infer import init_to_uniform

from numpyro_coarea.infer.evaluator import Evaluator, evaluator_of, layouts_of
from numpyro_coarea.infer.mass import Blocks
from numpyro_coarea.infer.prepare.guesses import Guesses
from numpyro_coarea.infer.search.starts import is_default_strategy
from numpyro_coarea.model.bound import BoundModel
from numpyro_coarea.model.program import Program


@dataclass(frozen=True)
class Request:
    model: BoundModel
    init_strategy: Callable = init_to_uniform
    init_params: Any = None  # of one chain
    prefer_forward: bool = False
    dense_mass: bool | Blocks | None = None
    allows_points: bool = False  # whether a surface of isolated points will do
    may_cut: bool = False  # whether long series may get coordinates and rows of their own
    reads_linear: bool = False  # whether linear rows may pin latents, and make a polytope
    splits_ranges: bool = True  # whether the ends of a range may get a slack each
    is_dense: bool = False  # whether the Jacobian's pattern is unknown, or may change
    guesses: Guesses | None = None

    @property
    def is_default(self) -> bool:
        """Whether the user has said nothing of where to start."""
        return self.init_params is None and is_default_strategy(self.init_strategy)

    def evaluator(self, program: Program) -> Evaluator:
        layouts = layouts_of(program, self.dense_mass, may_be_sparse=not self.is_dense)
        return evaluator_of(program, layouts, self.prefer_forward)
