"""A quick look for a second mode, where the usual attempts would take thousands of solves.

Each descent is Gauss and Newton's, and stops as soon as it nears the mode that is known. Only if
some end elsewhere, or many fail, are the usual attempts made.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from numpyro_coarea._util.journal import recalled
from numpyro_coarea._util.progress import set_up_bar
from numpyro_coarea.infer.search.basins import opposed
from numpyro_coarea.manifold.laplace.derivatives import Derivatives
from numpyro_coarea.manifold.laplace.hyperparameters import guess_after, marginal_mode
from numpyro_coarea.manifold.laplace.modes import Rest, descended

_HOME, _ELSEWHERE, _LOST = range(3)
_MOST_LOST = 0.25  # of the descents
_NO_MASS = 50.0  # nats; Laplace's method has been seen to be 36 off
_BEYOND = 2.0  # how much further out than the mode its image lies
_STAGES, _DIP = (0, 0.15, 0.4), 1.0  # shares of the way to the known hyperparameters, and nats


def is_unimodal(
    derivatives: Derivatives,
    position: np.ndarray,
    centre: np.ndarray,
    origins: np.ndarray,
    guesses: Sequence[np.ndarray] = (),
) -> bool:
    """Whether descents find no mode but the one at this position. `centre` is the prior's."""
    if (known := descended(derivatives, position)) is None:
        return False
    # Most second modes are nearly a mirror image, so each origin has one, and so has the mode.
    images = centre - np.vstack([_BEYOND * (position - centre), origins - centre])
    num_own = len(images) + len(origins)  # a guess that is lost says nothing of this model
    origins, ends = np.vstack([images, origins, *guesses]), []
    with set_up_bar("looking for other modes", len(origins)) as bar:
        for origin in origins:
            end = partial(_end, derivatives, known, origin)
            ends.append(recalled("look", derivatives.surface, (position, origin), end))
            bar.update()
            if ends[-1] == _ELSEWHERE or ends[:num_own].count(_LOST) > _MOST_LOST * num_own:
                return False
    return True


def _end(derivatives: Derivatives, known: Rest, origin: np.ndarray) -> int:
    fixed, spread = derivatives.fixed, known.plane.spread
    radius = min(0.1 + 0.02 * len(origin) ** 0.5, 0.7)

    def is_home(position: np.ndarray) -> bool:
        gaps = (position - known.position)[spread > 0] / spread[spread > 0]
        return bool(np.linalg.norm(gaps) < radius)

    if len(fixed):
        # The marginal rises all the way to a single mode. Where it falls, it may have another.
        here, way = None, (known.position - origin)[fixed]
        for share in _STAGES:
            start = guess_after(here, fixed, share * way) if here else origin
            if (there := descended(derivatives, start, radius, projects_first=not here)) is None:
                return _LOST
            if here and there.log_mass < here.log_mass - _DIP:
                mode = marginal_mode(derivatives, here.position)
                if mode is None or (here := descended(derivatives, mode.position)) is None:
                    return _LOST
                move = (known.position - here.position)[fixed] * derivatives.surface.scale[fixed]
                is_heavy = here.log_mass > known.log_mass - _NO_MASS
                if is_heavy and np.linalg.norm(np.linalg.solve(mode.root.T, move)) > 2:
                    return _ELSEWHERE
                break
            here = there
        assert here is not None
        origin = guess_after(here, fixed, (known.position - here.position)[fixed])
    end = descended(derivatives, origin, radius / 5, is_home, projects_first=not len(fixed))
    if end is None:
        return _LOST
    is_folded = opposed(np.stack([each.plane.at.jacobian for each in (end, known)])).any()
    is_light = end.log_mass < known.log_mass - _NO_MASS
    return _HOME if is_light or (is_home(end.position) and not is_folded) else _ELSEWHERE
