import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density
from scipy import stats
from support import public_data

from examples import wolfcamp

TABLE = [[1.5, -2, 1088.5], [3, 4, 500], [5, 7, 600]]


def read(tmp_path, text, **options):
    (tmp_path / "heads.csv").write_bytes(text.encode())
    return wolfcamp.read_wells(tmp_path / "heads.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        "x_km,y_km,head_m\nkm,km,[m]\n1.5,-2,1088.5\n3,4,500\n5,7,6e2",
        "\ufeffWells\r\n\r\nX (km); Y km;Head_m\r\n1.5;−2;1088.5\r\n;;\r\n3;4;500\r\n5;7;600\r\n",
        'well,head_m,x_km,y_km\n"a, b","1,088.5",1.5,-2\n,500,3,4\n# new\nc,600,5,7\n',
        "# x_km  y_km  head_m\n 1.5  -2 1088.5\n 3  4 500 \n 5  7 600\n",
        "\tx_km\ty_km\thead_m\n1\t1.5\t-2\t1088.5\n2\t3\t4\t500\n3\t5\t7\t600\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), TABLE)


def test_decimal_commas_need_their_option(tmp_path):
    text = "x_km;y_km;head_m\n1,500;-2;1.088,5\n3;4;500\n5;7;600\n"
    with pytest.raises(ValueError, match=r"line 2.*--decimal"):
        read(tmp_path, text)
    np.testing.assert_array_equal(read(tmp_path, text, decimal=","), TABLE)


@pytest.mark.parametrize("line", ["3,4", "3,4,", "3,4,1,088.5", "#N/A,4,5", "Total,,9", "3,4,inf"])
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(ValueError, match="line 3"):
        read(tmp_path, f"x_km,y_km,head_m\n1,2,3\n{line}\n5,6,7\n7,8,9\n")


def test_other_units_are_not_taken_for_these(tmp_path):
    with pytest.raises(ValueError, match="x_km, y_km, head_m"):
        read(tmp_path, "x_m,y_m,head_ft\n1,2,3\n")


@pytest.mark.slow
@pytest.mark.parametrize(("few", "num_fits"), [(0, 1), (np.inf, 7)])
def test_leaving_out_meets_a_closed_form(monkeypatch, few, num_fits):
    """The field has one of two values."""
    monkeypatch.setattr(wolfcamp, "FEW_DRAWS", few)
    monkeypatch.setattr(wolfcamp, "NUM_NODES", 40)
    aquifer = wolfcamp.Aquifer(np.random.default_rng(0).uniform(0, 200, (6, 2)))
    fields = np.array([0, 8])[:, None] * (aquifer.mesh.points[:, 0] > 100)
    w, refits = np.zeros(3 + len(aquifer.edge)), []

    def at_wells(w, log_t):
        return aquifer.wells(aquifer.flow(log_t, boundary=aquifer.on_edge(w)))

    roots = [np.asarray(jax.jacrev(at_wells)(w, 1.0 * each)) for each in fields]
    covariances = [root @ root.T + np.eye(6) for root in roots]
    heads = 600 + roots[1] @ np.random.default_rng(1).normal(size=len(w))

    def densities(used):
        laws = (stats.multivariate_normal(cov=each[np.ix_(used, used)]) for each in covariances)
        return np.array([law.pdf(heads[used] - 600) for law in laws])

    def fit(heads, is_used, num_samples):
        refits.append(is_used.sum())
        which = np.linspace(0, densities(is_used).sum(), 1000) > densities(is_used)[0]
        return {"log_t": 1.0 * fields[1 * which], "w": np.outer(which, w), "noise": 1.0 + 0 * which}

    aquifer.fit, whole = fit, np.ones(6, bool)
    found = aquifer.leave_one_out(fit(heads, whole, 1000), heads)[1]
    exact = [densities(whole).sum() / densities(others).sum() for others in ~np.eye(6, dtype=bool)]
    assert len(refits) == num_fits
    np.testing.assert_allclose(found, np.log(exact), atol=0.02)  # of a grid of 1,000 draws


def test_a_uniform_aquifer_under_a_tilted_edge_is_a_plane():
    table = wolfcamp.read_wells(public_data("wolfcamp") / "heads.csv")
    aquifer = wolfcamp.Aquifer(places := table[:, :2])
    w = np.r_[0, -0.7, -0.5, np.zeros(len(aquifer.edge))]
    values = {"sd": 1.0, "length": 60.0, "noise": 40.0, "w": w, "z": np.zeros(aquifer.mesh.shape)}
    _, trace = log_density(aquifer.model, (table[:, 2], np.ones(85, bool)), {}, values)
    plane = 600 - (places - (places.min(axis=0) + places.max(axis=0)) / 2) @ [1.4, 1]
    np.testing.assert_allclose(aquifer.wells(trace["head"]["value"]), plane)
    np.testing.assert_allclose(trace["east"]["value"], 1.4 * np.ptp(aquifer.mesh.points[:, 1]))
