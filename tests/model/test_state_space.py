import numpy as np
import numpyro.distributions as dist

from numpyro_coarea.model.series.priors import read_steps


def test_the_steps_of_a_state_space_are_read_under_any_numpyro():
    """That of 0.19 has no initial value."""
    fn = dist.GaussianStateSpace(3, np.array([[0.5]]), scale_tril=np.array([[2.0]]))
    steps = read_steps({"fn": fn, "value": np.array([[1.0], [2.0], [4.0]])})
    np.testing.assert_allclose(steps.residual.ravel(), [-1, -1.5, -3])
    np.testing.assert_allclose(steps.noise, 2)
