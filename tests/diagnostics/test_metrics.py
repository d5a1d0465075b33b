import numpy as np
import pytest
from scipy import stats

from numpyro_coarea import ConstraintError
from numpyro_coarea.diagnostics import Summary, coverage, moment_errors, w1, w1_floor

LEVELS = (np.arange(400) + 0.5) / 400
DRAWS = np.random.default_rng(0).normal(size=(50, 2))


def normal(mean, sd):
    table = stats.norm(np.c_[mean], np.c_[sd]).ppf(LEVELS)
    return Summary(mean, np.diag(np.square(sd)), table)


def test_w1_averages_the_marginal_distances():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(20_000, 2)), rng.exponential(size=(30_000, 2)) * [1, 3]
    expected = np.mean([stats.wasserstein_distance(a[:, i], b[:, i]) for i in range(2)])
    assert w1(a, b) == pytest.approx(expected, rel=2e-3)
    assert w1({"v": a[:, 1], "u": a[:, 0]}, Summary.of(b)) == w1(a, b)


@pytest.mark.parametrize(("size", "num_draws"), [(2000, 500), (2000, None), (np.inf, 1000)])
def test_floor_is_the_mean_distance_between_exact_samples(size, num_draws):
    rng, law = np.random.default_rng(1), stats.gamma(3)
    exact = Summary([3], [[3]], law.ppf(LEVELS)[None], size)
    counts = (num_draws, size) if num_draws else (size // 2, size // 2)
    distances = [
        w1(*(exact if n == np.inf else rng.gamma(3, size=n) for n in counts)) for _ in range(400)
    ]
    assert w1_floor(exact, num_draws) == pytest.approx(
        np.mean(distances), abs=4 * stats.sem(distances)
    )


def test_moment_errors_and_coverage_of_known_normals():
    truth, wide = normal([0, 0], [1, 1]), normal([3, 4], [2, 1])
    assert moment_errors(wide, truth) == pytest.approx((5, 0.5, 3 / np.sqrt(2)))
    expected = 2 * stats.norm.cdf(stats.norm.ppf(0.95) / 2) - 1
    assert coverage(normal([0, 0], [0.5, 0.5]), truth) == pytest.approx(expected, abs=1e-3)
    assert coverage(truth, truth, 0.5) == pytest.approx(0.5)


def test_pinned_coordinates_do_not_count_in_relative_errors():
    truth, ours = normal([0, 1], [1, 1e-12]), normal([0, 1], [1, 1e-10])
    assert moment_errors(ours, truth).sd == 0
    assert coverage(ours, truth) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: w1(DRAWS, DRAWS[:, :1]), "2 coordinates"),
        (lambda: moment_errors({"a": DRAWS}, {"b": DRAWS}), "same sites"),
        (lambda: w1({"a": DRAWS * np.nan}, DRAWS), "'a' holds NaN"),
        (lambda: w1({"a": DRAWS, "b": DRAWS[1:]}, DRAWS), "same number of draws"),
        (lambda: w1("draws", DRAWS), "array of numbers"),
        (lambda: w1_floor(DRAWS, 0), "num_draws"),
        (lambda: coverage(DRAWS, DRAWS, 90), "prob"),
        (lambda: coverage(DRAWS, np.ones((9, 2))), "do not vary"),
        (lambda: Summary([0, 0], np.eye(2), DRAWS), "shapes"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(ConstraintError, match=cause):
        call()
