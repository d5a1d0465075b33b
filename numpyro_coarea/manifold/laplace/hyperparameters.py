"""The few latents, such as a field's amplitude and length, with which all the others change.

Their joint mode with the field is useless: it makes the amplitude huge and the field small. So
they are fixed, the field is integrated out by Laplace's method, and a Gaussian is fitted to that.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from numpyro_coarea.manifold.laplace.derivatives import LARGE_SITE, Derivatives, Plane
from numpyro_coarea.manifold.laplace.modes import Rest, descended

_SMALL_SITE, _MAX_TRIED, _MAX_FIXED = 8, 24, 6  # latents
_NUDGE, _FELT = 0.25, 0.05
_LEAST_SHARE = 1e-4  # of the rows' volume, that the other coordinates must keep
_FIRST_WIDTH, _RADIUS = 0.15, 1.7
_MAX_FITS, _LONGEST_STEP, _MOST_GROWTH = 12, 4.0, 3.0


class Mode(NamedTuple):
    """Where a chart begins.

    Attributes:
        fixed: the indices of the hyperparameters.
        root: its rows are the axes of their Gaussian, in their own units.
    """

    position: np.ndarray
    fixed: np.ndarray = np.zeros(0, int)
    root: np.ndarray = np.zeros((0, 0))


def candidates(sizes: np.ndarray) -> np.ndarray:
    """The latents of the smallest sites, beside a large one. `sizes` are those of their sites."""
    count = min(np.sum(sizes <= _SMALL_SITE), _MAX_TRIED) * (sizes.max() >= LARGE_SITE)
    return np.argsort(sizes, kind="stable")[:count]


def holding_hyperparameters(derivatives: Derivatives, position: np.ndarray) -> Derivatives:
    """Those that most change the Jacobian or the prior's spread, for a Jacobian each."""
    tried = candidates(derivatives.priors.sizes) if derivatives.priors else np.zeros(0, int)
    if not len(tried):
        return derivatives
    apart, whole = replace(derivatives, fixed=tried), derivatives.plane(position)
    spread, effects = apart.spread(position), {}
    for index in tried:
        nudged = position + _NUDGE * (np.arange(len(position)) == index)
        if np.isfinite(np.hstack(apart.values(nudged))).all():
            there = apart.spread(nudged)
            turn = whole.inverse @ (apart.at(nudged).jacobian - whole.at.jacobian) * spread
            growth = np.log(there[spread > 0] / spread[spread > 0])
            effects[index] = np.nan_to_num(np.linalg.norm(turn) + np.linalg.norm(growth))
    fixed: list[int] = []
    for index in sorted(effects, key=lambda each: -effects[each]):
        # A row on hyperparameters alone could not be solved if they were all fixed.
        inside = whole.normals[:, [*fixed, index]]
        is_spared = np.linalg.det(np.eye(len(fixed) + 1) - inside.T @ inside) > _LEAST_SHARE**2
        fixed += [index] * bool(effects[index] > _FELT and is_spared and len(fixed) < _MAX_FIXED)
    return replace(derivatives, fixed=np.array(sorted(fixed), int))


def marginal_mode(derivatives: Derivatives, position: np.ndarray) -> Mode | None:
    """By quadratics through points about the width of the answer apart, which smooths a skew."""
    fixed, centre = derivatives.fixed, descended(derivatives, position, 0.03)
    if centre is None or not len(fixed):
        return centre and Mode(centre.position)
    root = _FIRST_WIDTH * np.eye(len(fixed))
    for _ in range(_MAX_FITS):
        offsets, rests = around(derivatives, centre, root)
        if not rests:
            root = root / _MOST_GROWTH
            continue
        terms = np.hstack([np.ones((len(offsets), 1)), offsets])
        products = (terms[..., None] * terms[:, None]).reshape(len(terms), -1)
        heights = [centre.log_mass - each.log_mass for each in rests]
        form = np.linalg.lstsq(products, heights)[0].reshape(len(fixed) + 1, -1)
        values, vectors = np.linalg.eigh(2 * form[1:, 1:])
        axes = (vectors / np.sqrt(np.maximum(values, _MOST_GROWTH**-2))).T
        step, root = -axes @ (2 * form[0, 1:]), axes @ root
        step *= min(1, _LONGEST_STEP / np.linalg.norm(step @ axes))
        for share in (1, 0.3, 0.1):
            moved = followed(derivatives, centre, share * step @ root)
            if moved is not None and moved.log_mass > centre.log_mass - 0.5:
                centre = moved
                break
        if np.linalg.norm(step) < 0.7 and np.abs(np.log(np.abs(values))).max() < 1:
            break
    return Mode(centre.position, fixed, root * derivatives.surface.scale[fixed])


def around(
    derivatives: Derivatives, centre: Rest, root: np.ndarray
) -> tuple[np.ndarray, list[Rest]]:
    """The modes at enough offsets, along the rows of `root`, for a quadratic. None if one fails."""
    offsets, rests = np.array([0 * root[0], *_star(len(root))]), [centre]
    for offset in offsets[1:]:
        if (rest := followed(derivatives, centre, offset @ root)) is None:
            return offsets, []
        rests.append(rest)
    return offsets, rests


def followed(derivatives: Derivatives, known: Rest, move: np.ndarray) -> Rest | None:
    """The mode once the hyperparameters have moved, from a guess that keeps the rows."""
    return descended(derivatives, guess_after(known, derivatives.fixed, move))


def guess_after(known: Rest, fixed: np.ndarray, move: np.ndarray) -> np.ndarray:
    plane: Plane = known.plane
    position = known.position - plane.spread * plane.correction(plane.at.jacobian[:, fixed] @ move)
    position[fixed] += move
    return position


def _star(size: int) -> Iterator[np.ndarray]:
    axes = list(np.eye(size))
    signs = (1, -1) if size == 2 else (1,)
    diagonals = [(a + sign * b) / 2**0.5 for a, b in combinations(axes, 2) for sign in signs]
    for direction in axes + diagonals:
        yield from (_RADIUS * direction, -_RADIUS * direction)
