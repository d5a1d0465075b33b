"""BlackJAX, imported at first use.

Importing it starts JAX's backend, after which `numpyro.set_host_device_count` and
`jax.distributed.initialize` no longer work. Importing this package must leave them usable.
"""

from types import ModuleType

import jax


def blackjax() -> ModuleType:
    # First use may be under a trace, and the import computes constants that outlive it.
    with jax.core.eval_context():
        import blackjax

    return blackjax
