"""What was stored with a release. Pickles name these models, so they must keep their names."""

import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS

import numpyro_coarea
from numpyro_coarea import CoCoS, baselines, constraint, pde

FOLDER = Path(__file__).with_name("010b5de")
KEY = jax.random.key(0)
PACKAGES = ["", ".baselines", ".diagnostics", ".flows", ".manifold", ".pde", ".problems"]

ROD = pde.GaussianField(pde.Grid(16), 8)
FINE_ROD = pde.GaussianField(pde.Grid(300))
DATA = {"y": np.array([0.15, -0.05, 0.1])}
# The fine rod has a subspace, whose arrays a file names by their path through the network.
FLOWS = {"mlp": ROD, "fno": FINE_ROD, "podno": ROD, "unet": ROD}
RUNS = ["darcy", "handler", "banded", "blocks", "tikhonov", "learned_prior"]


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal().expand(shape).to_event())


def field_model(field):
    values = field(normal("theta", field.num_modes))
    constraint("y", values[np.array([1, 4, 7]) * len(values) // 8], obs=None, noise=0.05)


def pressures(forward, y):
    constraint("pressure", forward(normal("theta", 8)), obs=y)


def curve():
    constraint("c", normal("y") * jnp.exp(normal("x")), obs=1.0)


def recorded_curve():
    numpyro.deterministic("c", normal("y") * jnp.exp(normal("x")))


def banded():
    constraint("c", jnp.diff(normal("u", 101)) + normal("drift"))


def blocks():
    constraint("c", normal("a", 30) + normal("b", 30), obs=1.0)


def learned_prior(flow):
    constraint("c", flow.as_prior("z", DATA)["theta"].sum())


def walled(k=0.1):
    """The factor is zero near the start."""
    x = normal("x", 2)
    constraint("c", x.sum())
    numpyro.factor("wall", -k * jnp.maximum(x[0] - 0.5, 0) ** 2)


def simplex():
    constraint("c", numpyro.sample("v", dist.Uniform().expand([3]).to_event()).sum(), obs=1.0)


def ranges():
    """A range with a latent end had one slack, and now has two."""
    x = normal("x", 3)
    constraint("c", x[1] - x[2])
    numpyro_coarea.inequality("b", x[0], 0, jnp.exp(x[1]))


def noisy(y=1.0):
    constraint("c", normal("x", 2).sum(), obs=y, noise=0.5)


def series():
    def step(x, _):
        x = jnp.sin(x) + 0.3 * numpyro.sample("kick", dist.Normal())
        return x, x

    constraint("c", scan(step, normal("first"), None, length=200)[1][::2], obs=0.1)


# The kernel of each stored run, and its arguments for `MCMC`.
KERNELS = {
    "jumps": (lambda: CoCoS(curve), {"num_chains": 2, "chain_method": "vectorized"}),
    "ranges": (lambda: CoCoS(ranges), {}),
    "sequential": (
        lambda: CoCoS(walled, proposal="hmc", dense_mass=True),
        {"num_chains": 2, "chain_method": "sequential"},
    ),
    "polytope": (lambda: CoCoS(simplex), {}),
    "nuts": (lambda: NUTS(noisy), {}),
    "series": (lambda: CoCoS(series, proposal="hmc", num_steps=2), {}),
    "tikhonov": (lambda: baselines.Tikhonov(curve, damping=0.1), {}),
    "oldest": (lambda: CoCoS(walled, proposal="hmc"), {}),
}


def unrun(name, num_samples=10):
    kernel, options = KERNELS[name]
    return MCMC(kernel(), num_warmup=200, num_samples=num_samples, progress_bar=False, **options)


def exported():
    """Every exported name and public member, with the parameters of those that are called."""
    found = {}
    for suffix in PACKAGES:
        package = importlib.import_module("numpyro_coarea" + suffix)
        for name in package.__all__:
            path, value = f"{package.__name__}.{name}", getattr(package, name)
            found[path] = parameters(value)
            if inspect.isclass(value):
                ours = [base for base in value.__mro__ if "numpyro_coarea" in base.__module__]
                for member in {each for base in ours for each in vars(base) if each[0] != "_"}:
                    found[f"{path}.{member}"] = parameters(getattr(value, member))
    return dict(sorted(found.items()))


def parameters(value):
    """A name, a kind and any default for each."""
    is_ours = "numpyro_coarea" in str(getattr(value, "__module__", ""))
    if not callable(value) or not is_ours or (inspect.isclass(value) and has_builtin_call(value)):
        return None
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [text(each.default)])]
        for each in inspect.signature(value).parameters.values()
    ]


def has_builtin_call(kind):
    return issubclass(kind, Exception | int)


def text(default):
    return getattr(default, "__name__", None) or repr(default)
