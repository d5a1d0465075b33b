"""One chain of CoCoS: its state, and one iteration as a pure function."""

# The names that earlier releases wrote into pickles. The present state is in `state`.
from numpyro_coarea.infer.chain.released import CoCoSState
from numpyro_coarea.infer.chain.state import CutLatents

__all__ = ["CoCoSState", "CutLatents"]
