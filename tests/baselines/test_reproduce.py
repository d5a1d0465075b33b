import jax
import numpy as np
import pytest

from benchmarks.reproduce.study import Study
from numpyro_coarea.baselines import Draws


def sample(key):
    return Draws({"theta": np.asarray(jax.random.key_data(key), float)}, 7.0, 0.5)


def interrupt(key):
    raise KeyboardInterrupt


def test_a_study_resumes_with_the_draws_of_an_unbroken_one(tmp_path):
    broken, whole = Study(tmp_path / "broken", quick=True), Study(tmp_path / "whole", quick=True)
    broken.draws("first", sample)
    with pytest.raises(KeyboardInterrupt):
        broken.draws("second", interrupt)
    for label, sampler in (("first", interrupt), ("second", sample)):
        resumed = broken.draws(label, sampler)
        assert np.array_equal(resumed.samples["theta"], whole.draws(label, sample).samples["theta"])
        assert (resumed.effective_size, resumed.acceptance) == (7.0, 0.5)
