"""A tree of records as JSON that names its arrays, and back. Reading builds only listed classes."""

import math
import re
from importlib import import_module
from typing import Any

import jax
import numpy as np

from numpyro_coarea._util import archive
from numpyro_coarea._util.trees import is_key
from numpyro_coarea.errors import ConstraintError

VERSION = 2
# Files hold these names and those of the fields. A class that moves changes only its module here.
_MODULES = {
    "._util.indices": "Indices",
    ".baselines.kernels": "_DampedFactor",
    ".external.calls": "Calls",
    ".infer.chain.state": "CoCoSState CutLatents Statistics",
    ".infer.plan": "Origin Plan",
    ".infer.smc.annealing": "Record",
    ".manifold.adaptation": "AdaptState Schedule",
    ".manifold.atlas.charts": "AtMode Chart Drift",
    ".manifold.atlas.schedule": "JumpState Tally",
    ".manifold.jacobian.banded": "Banded",
    ".manifold.jacobian.factors": "Blocks Dense Diagonal SharedColumns SharedRows",
    ".manifold.mass_factors": "MassFactors",
    ".manifold.polytope.billiard": "Polytope",
    ".manifold.polytope.box": "Box",
    ".manifold.surface": "Point",
    ".manifold.unlifted": "Combinations",
    "blackjax.adaptation.mass_matrix": "WelfordAlgorithmState",
    "blackjax.adaptation.step_size": "DualAveragingAdaptationState",
    "numpyro.infer.hmc": "HMCState",
    "numpyro.infer.hmc_util": "HMCAdaptState",
}
RECORDS = {name: module for module, names in _MODULES.items() for name in names.split()}
# What older files call a record, or a field of one.
_RENAMED = {
    "Mixing": "MassFactors",
    "AdaptState.mixing": "mass_factors",
    "Plan.is_brief": "has_short_moves",
    "Plan.is_thrifty": "is_low_budget",
    "Point.guide": "guidance",
    "Tally.blocks": "batches",
}


def record_class(name: str) -> type:
    return getattr(import_module(RECORDS[name], "numpyro_coarea"), name)


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "") -> Any:
    """Its arrays are added to `arrays`, each named after its path."""

    def by_name(parts: dict[str, Any]) -> dict[str, Any]:
        return {name: encode(part, arrays, f"{path}.{name}") for name, part in parts.items()}

    kind = type(value)
    if isinstance(value, np.generic):
        return encode(value.item(), arrays)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if is_key(value):
        data = encode(jax.random.key_data(value), arrays, path)
        return {"key": data, "generator": str(jax.random.key_impl(value))}
    if kind.__name__ in RECORDS and kind is record_class(kind.__name__):
        parts = value._asdict() if hasattr(value, "_asdict") else vars(value)
        parts = {"latents": dict(value), **parts} if isinstance(value, dict) else parts
        return {"record": kind.__name__, "fields": by_name(parts)}
    if isinstance(value, dict):  # as pairs, since a key may be a tuple of names
        keys = sorted(value, key=str)
        return {"dict": [[encode(k, {}), encode(value[k], arrays, f"{path}.{k}")] for k in keys]}
    if kind in (list, tuple):
        return {kind.__name__: [encode(v, arrays, f"{path}.{i}") for i, v in enumerate(value)]}
    if not hasattr(value, "__array__") or np.asarray(value).dtype.kind not in "biufc":
        raise ConstraintError(f"A file cannot hold '{path[1:]}', which is a {kind.__name__}.")
    name = re.sub(r"[^\w.]", "_", path[1:200], flags=re.ASCII)  # a site's name is any text
    while name in arrays:
        name += "_"
    arrays[name] = np.asarray(value)
    return {"array": name}


def decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"float": text}:
            return float(text)
        case {"key": data, "generator": generator}:
            return jax.random.wrap_key_data(decode(data, arrays), impl=generator)
        case {"record": name, "fields": parts}:
            fields = {_RENAMED.get(f"{name}.{k}", k): decode(v, arrays) for k, v in parts.items()}
            return record_class(_RENAMED.get(name, name))(**fields)
        case {"dict": pairs}:
            return {decode(k, arrays): decode(v, arrays) for k, v in pairs}
        case {"list": parts} | {"tuple": parts}:
            return (list if "list" in node else tuple)(decode(part, arrays) for part in parts)
    return node


def are_equal(a: Any, b: Any) -> bool:
    """As a file would hold them."""
    ours: dict[str, np.ndarray] = {}
    theirs: dict[str, np.ndarray] = {}
    is_alike = encode(a, ours) == encode(b, theirs)
    return is_alike and all(np.array_equal(ours[k], theirs[k], equal_nan=True) for k in ours)


def write(path: archive.PathLike, kind: str, header: dict, contents: dict[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}
    header = {**header, "precision": _precision(), "contents": encode(contents, arrays)}
    archive.write(path, kind, VERSION, header, arrays)


def read(path: archive.PathLike, kind: str) -> tuple[dict, dict[str, Any]]:
    """The header and the contents, which in version 1 are plain arrays."""
    header, arrays = archive.read(path, kind, VERSION)
    try:
        precision = header["precision"]
        contents = arrays if header["version"] == 1 else decode(header["contents"], arrays)
    except Exception as error:
        raise archive.damaged(path, kind, error) from error
    if precision != _precision():
        raise ConstraintError(
            f"{path} is of another run: its precision is {precision}, not {_precision()}. Call "
            f"numpyro.enable_x64({precision == 'float64'}) first."
        )
    return header, contents


def _precision() -> str:
    return jax.numpy.result_type(float).name
