"""When an integral from weighted proposals cannot be trusted."""

from numpyro_coarea._util.weights import MAX_PARETO_K
from numpyro_coarea.manifold.atlas.integral import Integral

MIN_EFFECTIVE, _MIN_IF_HEAVY = 100, 250
_MAX_OUT_OF_REACH, _MAX_AT_EDGE, _MAX_ERROR = 0.25, 0.05, 0.1


def doubt(found: Integral) -> str | None:
    size, k = found.effective_size, found.pareto_k
    if size < MIN_EFFECTIVE or (k > MAX_PARETO_K and size < _MIN_IF_HEAVY):
        return f"the weights are heavy: they are worth {size:.0f} draws, and Pareto k is {k:.2f}"
    if found.out_of_reach > _MAX_OUT_OF_REACH:
        return f"{found.out_of_reach:.0%} of the posterior is out of the proposals' reach"
    if found.at_edge > _MAX_AT_EDGE:
        return "the posterior goes on past the charts' edge: it has a long tail, or is improper"
    if not found.standard_error <= _MAX_ERROR:
        return f"its error is {found.standard_error:.2g}, which a larger `num_proposals` may lower"
    return None
