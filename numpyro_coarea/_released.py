"""The names that earlier releases wrote into pickles and files, and what they are called now."""

import importlib
import re
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From folder, to folder, and the modules that kept their names.
_MOVES = [
    ("", "model", "handlers sites"),
    ("manifold.", "manifold.jacobian", "banded derivatives factors layout sparse_layout"),
    ("manifold.", "_util", "indices"),
    ("infer.", "infer.smc", "annealing"),
    ("flows.", "flows.validate", "calibration correction field_diagnostics importance"),
    ("flows.", "flows.fit", "architecture centring domain fitted"),
    ("flows.", "flows.networks", "layers mlp normalisers objectives operators subspace unet"),
    ("flows.", "flows.variables", "bridge schema supports"),
]
_MODULES = {old + name: f"{new}.{name}" for old, new, names in _MOVES for name in names.split()}
_MODULES |= {"flows.canvas": "flows.networks.grid", "flows.witness": "flows.fingerprint"}
_MODULES |= {"manifold.mixing": "manifold.mass_factors"}
_IN_FILES = {"Canvas": "GridTransform", "canvas": "transform", "witness": "fingerprint"}
_NAMES = _IN_FILES | {"Witness": "Fingerprint", "_witness": "_fingerprint", "Mixing": "MassFactors"}
# A typed key's pickle names this module, which JAX 0.10.2 has split into these.
_OLD_KEYS, _NEW_KEYS = "jax._src.prng", ("prng", "threefry2x32", "rbg")


def restore_attributes(self: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of a class that has renamed an attribute."""
    vars(self).update({_NAMES.get(name, name): value for name, value in state.items()})


def as_stored(text: str) -> str:
    """Files and checkpoints keep their first names, so that their format stays the same."""
    for old, new in _IN_FILES.items():
        text = re.sub(rf"\b{new}\b", old, text)
    return text


class _MovedModules(MetaPathFinder, Loader):
    """Imports a stand-in for each, which looks its names up in their new place."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_moved = package == __package__ and rest in _MODULES
        return ModuleSpec(name, self) if is_moved or name == _OLD_KEYS else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _OLD_KEYS:  # this finder comes last, so JAX has none of its own
            for part in _NEW_KEYS:
                names = vars(importlib.import_module(f"jax._src.random.{part}"))
                vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})
            # A generator has gained fields, so take the present one of that name.
            known = vars(module)["prngs"]
            vars(module)["PRNGImpl"] = type("PRNGImpl", (), {"__new__": lambda _, *a: known[a[5]]})
            return
        new = importlib.import_module("." + _MODULES[module.__name__.split(".", 1)[1]], __package__)
        vars(module)["__getattr__"] = lambda name: getattr(new, _NAMES.get(name) or name)


sys.meta_path.append(_MovedModules())
