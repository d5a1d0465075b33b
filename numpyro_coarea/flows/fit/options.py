"""The options of training, checked, and with the defaults that suit the backbone."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from numpyro_coarea._util.archive import PathLike
from numpyro_coarea._util.arguments import require_choice, require_counts, require_positive
from numpyro_coarea.errors import ConstraintError, warn
from numpyro_coarea.flows.networks.objectives import OBJECTIVES
from numpyro_coarea.flows.variables.bridge import Bridge
from numpyro_coarea.flows.variables.fields import Fields, check_fields, read_fields
from numpyro_coarea.flows.variables.schema import Schema

BACKBONES = ("mlp", "fno", "podno", "unet")
_FOR_VECTORS = {"max_steps": 16_000, "batch_size": 1024, "depth": 4}
_FOR_COEFFICIENTS = {"max_steps": 4000, "batch_size": 256, "depth": 3}
_FOR_OPERATORS = {"max_steps": 2000, "batch_size": 16, "depth": 3}


class Budget(NamedTuple):
    """What the training loop needs to know."""

    max_steps: int
    batch_size: int
    learning_rate: float
    tolerance: float
    checkpoint: PathLike | None
    label: str | None  # of the progress bar, if there is one


@dataclass(frozen=True)
class Options:
    """See `CoCoFlow`."""

    max_steps: int
    batch_size: int
    depth: int
    objective: str = "flow_matching"
    backbone: str = "mlp"
    fields: Fields = ()
    reference: str = "prior"
    centre: bool | None = None
    width: int | None = None
    num_modes: int | None = None
    learning_rate: float = 0.01
    tolerance: float = 1e-5
    checkpoint: PathLike | None = None
    progress_bar: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - set(names)):
            raise ConstraintError(f"Training has no option {unknown}. Use any of {names}.")
        marked = read_fields(given.get("fields"))
        is_operator = given.get("backbone", "mlp") != "mlp"
        defaults = _FOR_OPERATORS if is_operator else _FOR_COEFFICIENTS if marked else _FOR_VECTORS
        options = cls(**{**defaults, **given, "fields": marked})
        options._check()
        if options.is_white:
            warn(
                "White noise has no limit as a function, so a flow from it gets the fine scales "
                "wrong as the grid is refined. Use it for comparison only, or reference='prior'."
            )
        # The centring makes the data's posterior resemble a standard normal reference.
        is_default = options.objective == "flow_matching" and not marked
        if options.centre is None and (is_default or options._lacks_standard_reference):
            return replace(options, centre=False)
        return options

    @property
    def is_white(self) -> bool:
        return self.reference == "white"

    @property
    def budget(self) -> Budget:
        sizes = int(self.max_steps), int(self.batch_size)
        rates = float(self.learning_rate), float(self.tolerance)
        return Budget(*sizes, *rates, self.checkpoint, "training" if self.progress_bar else None)

    def check_sites(self, schema: Schema, bridge: Bridge | None) -> None:
        check_fields(self.fields, schema, bridge, self.backbone != "mlp" or self.is_white)

    def side_budget(self, label: str, batch_size: int) -> Budget:
        """For a small regression that prepares the flow's training."""
        shown = label if self.progress_bar else None
        return Budget(min(int(self.max_steps), 4000), batch_size, 0.01, 1e-5, None, shown)

    @property
    def _lacks_standard_reference(self) -> bool:
        return self.is_white or self.objective == "encode_decode_mean_flow"

    def _check(self) -> None:
        require_choice("objective", self.objective, OBJECTIVES)
        require_choice("backbone", self.backbone, BACKBONES)
        require_choice("reference", self.reference, ("prior", "white"))
        require_choice("centre", self.centre, (None, True, False))
        require_counts(max_steps=self.max_steps, batch_size=self.batch_size, depth=self.depth)
        sizes = {"width": self.width, "num_modes": self.num_modes}
        require_counts(**{name: size for name, size in sizes.items() if size is not None})
        require_positive(learning_rate=self.learning_rate, tolerance=self.tolerance)
        if (self.backbone != "mlp" or self.is_white) and len(self.fields) != 1:
            raise ConstraintError(
                f"backbone={self.backbone!r} with reference={self.reference!r} works on the grid "
                f"of one field, and {len(self.fields)} are marked. Pass fields={{site: field}}."
            )
        if self.num_modes is not None and self.backbone == "mlp":
            raise ConstraintError("`num_modes` sizes an operator. Choose a `backbone`, or omit it.")
        if self.centre and self._lacks_standard_reference:
            raise ConstraintError(
                "Centring replaces the normaliser that white noise and the encode–decode objective "
                "are defined by. Pass centre=False."
            )
