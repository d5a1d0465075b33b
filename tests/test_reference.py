"""Every public object is in the reference, says what it takes and returns, and has an example."""

import doctest
import importlib.metadata
import inspect
import re
import warnings

import matplotlib.pyplot as plt
import pytest
from support import ROOT

import numpyro_coarea
from numpyro_coarea.diagnostics.worth import DataWorth
from numpyro_coarea.infer.laplace.fit import Laplace

PACKAGES = [
    "",
    ".baselines",
    ".diagnostics",
    ".external",
    ".flows",
    ".manifold",
    ".pde",
    ".problems",
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (importlib.import_module(f"numpyro_coarea{each}") for each in PACKAGES)
    for name in module.__all__
}
PAGES = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/reference/*.md")))
IMPORTS = re.search(r"```python\n(.*?)```", PAGES, re.DOTALL)[1]
NEVER_BUILT = {"ConstraintError", "ConstraintWarning", "Draws", "Failure", "FieldMoments"}


def with_methods(each):
    """A sampler's or a handler's own methods are for NumPyro to call."""
    if each is numpyro_coarea.laplace:
        return [each, Laplace.sample, Laplace.check]
    if each is numpyro_coarea.diagnostics.data_worth:
        return [each, DataWorth.best, DataWorth.share_of, DataWorth.plot]
    if (
        not inspect.isclass(each)
        or each.__name__ in NEVER_BUILT
        or hasattr(each, "postprocess_fn")
        or hasattr(each, "process_message")
    ):
        return [each]
    ours = [base for base in each.__mro__ if base.__module__.startswith("numpyro_coarea")]
    bases = ours if each.__name__ == "GaussianField" else [each]
    names = (name for base in bases for name in vars(base) if name[0] != "_" or name == "__call__")
    return [each, *(method for name in names if inspect.isroutine(method := getattr(each, name)))]


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_documented(name):
    assert f"::: {name}\n" in PAGES
    if PUBLIC[name].__name__ in NEVER_BUILT:  # by users, so their arguments need no account
        assert "Examples:" in PUBLIC[name].__doc__
        return
    for each in with_methods(PUBLIC[name]):
        text, is_call = inspect.getdoc(each), each.__name__ == "__call__"
        if each.__qualname__ == "Darcy1D.__call__":  # a faster form of its base's
            continue
        signature = inspect.signature(each.__init__ if inspect.isclass(each) else each)
        names = [name for name in signature.parameters if name != "self" and name[0] != "_"]
        unnamed = [name for name in names if f"{name}: " not in text]
        assert unnamed == [], each
        assert "Returns:" in text or signature.return_annotation in (None, "None"), each
        assert "Examples:" in text or is_call, each


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_its_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(IMPORTS, names := {})
    runner, report = doctest.DocTestRunner(), []
    for each in with_methods(PUBLIC[name]):
        test = doctest.DocTestParser().get_doctest(inspect.getdoc(each), names, name, None, 0)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            runner.run(test, out=report.append, clear_globs=False)
        names = test.globs if each is PUBLIC[name] else names
    plt.close("all")
    assert runner.tries
    assert not runner.failures, "".join(report)


def test_the_version_is_that_of_the_distribution():
    assert numpyro_coarea.__version__ == importlib.metadata.version("numpyro-coarea")
