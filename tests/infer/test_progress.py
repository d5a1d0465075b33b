"""Silence needs no environment variable, and quick work shows nothing."""

import jax
import numpy as np
import pytest
from field_cases import linear
from support import normal

from numpyro_coarea import CoCoS, constraint, laplace
from numpyro_coarea._util import progress


def model(solver):
    constraint("c", solver(normal("x", 3)), obs=1.0)


def set_up(solver, **options):
    CoCoS(model, proposal="nuts", **options).init(jax.random.key(0), 10, None, (solver,), {})


def quick_answer(solver, **options):
    laplace(jax.random.key(0), model, solver, **options).check(jax.random.key(1), 16)


@pytest.mark.parametrize("work", [set_up, quick_answer])
@pytest.mark.parametrize(
    ("delay", "progress_bar", "is_shown"), [(0, True, True), (0, False, False), (1e6, True, False)]
)
def test_only_long_work_that_may_be_shown_is(
    work, delay, progress_bar, is_shown, monkeypatch, capsys
):
    class Bar(progress.tqdm):  # whatever the environment says
        def __init__(self, **options):
            super().__init__(**{"disable": False, **options})

    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(progress, "tqdm", Bar)
    work(linear(np.ones((1, 3))), progress_bar=progress_bar)
    shown = "".join(capsys.readouterr())
    assert ("solver calls" in shown) if is_shown else not shown
