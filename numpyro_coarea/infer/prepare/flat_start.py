"""A polytope as a prepared problem. Its linear algebra gives the start and the rank."""

from itertools import chain

import numpy as np

from numpyro_coarea._util.compiling import quick_jit
from numpyro_coarea.infer.evaluator import Evaluator
from numpyro_coarea.infer.prepare.polytopes import Flat
from numpyro_coarea.infer.prepare.prepared import Prepared
from numpyro_coarea.infer.prepare.request import Request
from numpyro_coarea.infer.search.scales import FAR_OFF, first_scale
from numpyro_coarea.infer.search.starts import FIXED_KEY, StartSearch
from numpyro_coarea.manifold import probes
from numpyro_coarea.manifold.polytope.box import Box
from numpyro_coarea.manifold.surface import COARSEST_TOLERANCE, Surface


def centre_of(flat: Flat) -> np.ndarray:
    """As unconstrained latents."""
    polytope = flat.polytope
    return np.where(polytope.is_free, quick_jit(Box.coordinates)(polytope.box, polytope.centre), 0)


def at_centre(
    flat: Flat, request: Request, evaluator: Evaluator, search: StartSearch
) -> Prepared | None:
    """None if rounding blurs the surface there, which the usual checks will explain."""
    table, box = evaluator.table, flat.polytope.box
    scale = first_scale(table, search.prior_draws(FIXED_KEY))
    # A wide prior about zero, or a flat one, says less of a latent's units than the polytope does.
    sizes = 2 ** np.round(np.log2(flat.sizes))
    is_better = np.isinf(box).all(axis=0) & (table.is_flat | (sizes > FAR_OFF * scale))
    evaluator = evaluator.with_surface(scale=np.where(is_better, sizes, scale).astype(scale.dtype))
    start = np.asarray(quick_jit(Surface.lift)(evaluator.surface, centre_of(flat)))
    direction = probes.generic_direction(len(start)).astype(start.dtype)
    rows = evaluator.rows(start + probes.stencil(direction))
    rounding = probes.rounding_error(rows, probes.spans(rows)[0]).astype(start.dtype)
    evaluator = evaluator.with_surface(rounding=rounding)
    # A sparse factor needs more than independent rows, so the dense one may have to stand in.
    for each in chain([evaluator], evaluator.with_other_derivatives()):
        here = each.probe(start, direction)
        is_sound = here.factor_error < np.finfo(start.dtype).eps ** 0.25
        if is_sound and here.resolution <= COARSEST_TOLERANCE:
            return Prepared(request, each, each, search, start)
        if each.is_dense:
            break
    return None
