"""The linear programs behind pins and conflicts: in any units, and few of them."""

import numpy as np
import pytest
from scipy import sparse

from numpyro_coarea.manifold.polytope import interior
from numpyro_coarea.manifold.polytope.extent import endless
from numpyro_coarea.manifold.polytope.interior import find_interior
from numpyro_coarea.manifold.polytope.preconditioning import fit_ellipsoid
from numpyro_coarea.manifold.polytope.span import Span

EPS = np.finfo(float).eps


def analysed(rows, walls):
    return find_interior(sparse.csr_array(rows), sparse.csr_array(walls), EPS)


def box(lower, upper):
    """The walls of the finite ends, lower ones first."""
    eye = np.eye(len(lower))
    walls = np.r_[np.c_[eye, np.negative(lower)], np.c_[-eye, upper]]
    return walls[np.isfinite(walls[:, -1])]


def random_polytope(rng, kind):
    """Rows and walls about a point, and the walls that were made to pin or to conflict."""
    size = rng.integers(5, 12)
    point = rng.normal(size=size) * rng.integers(2, size=size)

    def through_point(count):
        slopes = rng.normal(size=(count, size)) * (rng.random((count, size)) < 0.5)
        slopes[np.arange(count), rng.permutation(size)[:count]] = 1
        return np.c_[slopes, -slopes @ point]

    rooms = rng.choice([1e-9, 1, 1, 3, 1e20, np.inf], (2, size))
    rows, loose = through_point(2), through_point(3) + np.eye(size + 1)[-1]
    walls = np.r_[box(point - rooms[0], point + rooms[1]), loose]
    if kind == "roomy":
        return rows, walls, []
    # Walls whose sum is a row leave each other no room.
    shut = through_point(2)
    shut = np.r_[shut, [rows[0] - shut.sum(axis=0) - (kind == "empty") * np.eye(size + 1)[-1]]]
    return rows, np.r_[shut, walls], [0, 1, 2]


def rescaled(rng, rows, walls):
    units = np.append(10 ** rng.uniform(-12, 12, rows.shape[1] - 1), 1)
    return [each / units * 10 ** rng.uniform(-12, 12, (len(each), 1)) for each in (rows, walls)]


@pytest.mark.parametrize("kind", ["roomy", "pinned", "empty"])
def test_no_verdict_depends_on_the_units(kind):
    for seed in range(24):
        rng = np.random.default_rng(seed)
        *given, shut = random_polytope(rng, kind)
        ranks = set()
        for rows, walls in (given, rescaled(rng, *given), rescaled(rng, *given)):
            point, units, pinned, conflict = analysed(rows, walls)
            assert (conflict is not None) == (kind == "empty"), seed
            if conflict is not None:
                assert analysed(rows[conflict[0]], walls[conflict[1]]).conflict, seed
                continue
            assert pinned.tolist() == shut, seed
            at, equations = np.append(point, 1), np.r_[rows, walls[shut]]
            assert np.all(walls[len(shut) :] @ at > 0), seed
            assert np.all(np.abs(equations @ at) <= 1e-8 * np.abs(equations) @ np.append(units, 1))
            ranks.add(Span.of(sparse.csr_array(equations[:, :-1] * units), EPS**0.7).tangents.shape)
        assert len(ranks) <= 1, seed


@pytest.mark.parametrize("thin", [1e-6, 1e-12, 1e-30])
def test_a_thin_part_beside_a_pinned_one_keeps_its_room(thin):
    """x₀ + x₁ = 0, x₁ + x₂ + x₃ is thin, and x₃ + x₄ + x₅ = 1."""
    rows = np.array([[1, 1, 0, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0, -thin], [0, 0, 0, 1, 1, 1, -1]])
    found = analysed(rows, box(np.zeros(6), np.ones(6)))
    assert found.pinned.tolist() == [0, 1]
    assert np.all(found.point[2:] > 0)
    assert found.point[2:4].sum() == pytest.approx(thin, rel=1e-6, abs=0)


@pytest.mark.parametrize("is_linked", [False, True])
def test_all_pins_take_a_few_linear_programs(monkeypatch, is_linked):
    calls, linprog, count = [], interior.linprog, 200
    monkeypatch.setattr(interior, "linprog", lambda *a, **k: calls.append(a) or linprog(*a, **k))
    upper = np.random.default_rng(0).uniform(size=2 * count + 2).round(2) + 0.1
    pairs = np.kron(np.eye(count + 1), [1, 1])[:count]
    rows = np.c_[pairs, -(pairs @ upper).round(2) * (np.arange(count) % 2)]
    if is_linked:
        total = upper[-2:].sum() / 2 - rows[:, -1].sum()
        rows = np.r_[rows, [np.append(np.ones(len(upper)), -total)]]
    assert len(analysed(rows, box(0 * upper, upper)).pinned) == 2 * count
    assert len(calls) <= 4


def test_a_long_recursion_keeps_its_units():
    """Slopes alone would make each state's unit half of the last one's."""
    size = 1500
    rows = sparse.eye_array(size - 1, size + 1, k=1) - sparse.eye_array(size - 1, size + 1) / 2
    rows = sparse.hstack([-sparse.eye_array(size - 1), rows]).toarray()
    found = analysed(rows, box(np.zeros(2 * size - 1), np.ones(2 * size - 1)))
    assert not len(found.pinned)
    assert found.point.min() > 1e-12


def test_a_needle_is_rounded_from_its_tip():
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    widths = np.array([1e-6, 1, 1e6])
    rooms = np.r_[1e-6 * widths, widths]
    centre, axes = fit_ellipsoid(np.r_[turn, -turn], rooms, np.zeros(3), np.zeros((3, 3)))
    np.testing.assert_allclose(turn @ centre / widths, 0.5, atol=0.1)
    np.testing.assert_allclose(np.linalg.norm(turn @ axes, axis=1) / widths, 0.5, atol=0.1)


def test_rays_are_found_in_any_units():
    """x₀ = x₁ may grow, x₂ + x₃ may not, x₄ is free, and x₅ is held between x₂ and x₃."""
    rows = np.array([[1, -1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0]], float)
    walls = np.r_[np.eye(4, 7), [[0, 0, -1, 0, 0, 1, 0], [0, 0, 0, 1, 0, -1, 0]]]
    for seed in range(10):
        scaled = rescaled(np.random.default_rng(seed), rows, walls)
        assert endless(*(sparse.csr_array(each[:, :-1]) for each in scaled)).tolist() == [0, 1, 4]
