"""A kernel as its name and its options, and back."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from numpyro.infer import HMC, initialization

from numpyro_coarea.errors import ConstraintError
from numpyro_coarea.infer.kernel import CoCoS
from numpyro_coarea.infer.storage.codec import encode

_MODULES = {"CoCoS": ".infer.kernel", "Hausdorff": ".baselines", "Tikhonov": ".baselines"}
_STRATEGIES = {k: v for k, v in vars(initialization).items() if k.startswith("init_to_")}


def kernel_class(name: str) -> Any:
    """None for a kernel that cannot be made from a file."""
    module = _MODULES.get(name)
    return getattr(import_module(module, "numpyro_coarea"), name) if module else None


def options_of(kernel: Any) -> dict[str, Any]:
    """By the names of its arguments. Functions are left out, but for NumPyro's own strategies."""
    if isinstance(kernel, CoCoS):
        options = vars(kernel._options) | {"forward_mode_differentiation": kernel._prefer_forward}
        options |= {"damping": kernel._damping} if hasattr(kernel, "_damping") else {}
    else:
        names = [*inspect.signature(HMC).parameters, "max_tree_depth"]
        options = {name: getattr(kernel, f"_{name}", None) for name in names}
        options = {name: value for name, value in options.items() if not callable(value)}
    strategy, options["init_strategy"] = getattr(kernel, "_init_strategy", None), None
    function: Any = getattr(strategy, "func", strategy)
    keywords = getattr(strategy, "keywords", {})
    if function in _STRATEGIES.values():
        with suppress(ConstraintError):
            encode(keywords, {})
            options["init_strategy"] = function.__name__, keywords
    return options


def kernel_from(name: str, options: dict[str, Any], model: Any) -> CoCoS:
    options = dict(options)
    implied = {name: options.pop(name) for name in ("may_cut", "may_stop_early")}
    if strategy := options.pop("init_strategy"):
        function, keywords = _STRATEGIES[strategy[0]], strategy[1]
        options["init_strategy"] = partial(function, **keywords) if keywords else function
    kernel = kernel_class(name)(model, **options)
    kernel._options = replace(kernel._options, **implied)
    return kernel
