import pytest
from flows.cases import KEY, SMALL, linear

from numpyro_coarea.flows import CoCoFlow


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """These modules keep theirs: they share a few networks, which are slow to compile."""


@pytest.fixture(scope="session")
def flow():
    return CoCoFlow.from_simulations(KEY, linear, num_simulations=50_000, max_steps=1500, **SMALL)
