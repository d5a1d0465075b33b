"""When an integral from weighted proposals cannot be trusted."""

from numpyro_coarea._util.weights import MAX_PARETO_K
from numpyro_coarea.manifold.atlas.integral import Integral

MIN_EFFECTIVE, _MIN_IF_HEAVY = 100, 250
_MAX_OUT_OF_REACH, _MAX_AT_EDGE, _MAX_ERROR = 0.25, 0.05, 0.1


def doubt(found: Integral) -> str | None:
    size, k = found.effective_size, found.pareto_k
    if size < MIN_EFFECTIVE or (k > MAX_PARETO_K and size < _MIN_IF_HEAVY):
        return f"the importance weights are degenerate (ESS = {size:.0f}, Pareto k = {k:.2f})"
    if found.out_of_reach > _MAX_OUT_OF_REACH:
        return f"{found.out_of_reach:.0%} of the posterior is never proposed"
    if found.at_edge > _MAX_AT_EDGE:
        return "the posterior has heavier tails than the proposals, or is improper"
    if not found.standard_error <= _MAX_ERROR:
        return f"its standard error is {found.standard_error:.2g} (raise `num_proposals`)"
    return None
