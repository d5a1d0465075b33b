"""The sampling loops that NumPyro has compiled. It keeps them in globals, and kernels with them."""

from typing import Any

import jax
from numpyro import util


def forget_loops(kernel: Any) -> None:
    """Make `MCMC` trace this kernel again, and no other. A loop is kept by its body."""
    loops = getattr(util.fori_collect, "_cache", {})
    for key in list(loops):
        sampler = getattr(key[0], "keywords", {}).get("sampler")
        held = getattr(sampler, "__dict__", {}).values()  # `Gibbs` holds its blocks' kernels
        blocks = (each for group in held if isinstance(group, list | tuple) for each in group)
        if any(each is kernel for each in (sampler, *blocks)):
            del loops[key]


def free_spent_loops() -> None:
    """Without a progress bar each run compiles a loop that is never looked up again."""
    if loop := getattr(util, "_fori_collect_loop", None):
        as_numpyro_jits_it: Any = jax.jit(loop, static_argnums=(0, 1), donate_argnums=3)
        as_numpyro_jits_it.clear_cache()
