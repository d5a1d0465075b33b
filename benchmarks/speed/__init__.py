"""Speed beside the peers, as ratios within one run."""

import os

import jax

# On several cores XLA's idle threads spin, and CPU time would count them against every sampler.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
jax.config.update("jax_enable_x64", True)
