import numpy as np
import pytest
from scipy import special
from support import assert_mean, draws_of, public_data, run

from benchmarks import real_data
from examples import pumping_test
from numpyro_coarea import ManifoldConstraint, diagnose

pytestmark = pytest.mark.optimised


def test_the_well_function():
    u = np.logspace(-7, 2, 40)
    np.testing.assert_allclose(pumping_test.well_function(u), special.exp1(u), rtol=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "# minutes, metres\n0.5 -0.1\n2\t-0.25\n",
        "\ufeffWell 30\r\n\r\ntime;head\r\n0.5;-0.1\r\n2;−0.25\r\n;\r\n",
        '"time","head"\n"0.5","-0.1"\n"2","-0.25"',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "table.txt").write_bytes(text.encode())
    table = pumping_test.read_table(tmp_path / "table.txt")
    np.testing.assert_array_equal(table, [[0.5, -0.1], [2, -0.25]])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("head,time\n-0.1,0.5\n-0.25,2\n", {"columns": (2, 1)}),
        ("well,time,head\nH30,0.5,-0.1\nH30,2,-0.25\n", {"columns": (2, 3)}),
        ("time;head\n0,5;-0,1\n2;-0,25\n", {"decimal": ","}),
    ],
    ids=["swapped", "extra", "decimal commas"],
)
def test_other_tables_name_the_option_that_reads_them(tmp_path, text, options):
    (tmp_path / "table.txt").write_text(text)
    with pytest.raises(ValueError, match=f"line 2.*--{next(iter(options))}"):
        pumping_test.read_table(tmp_path / "table.txt")
    table = pumping_test.read_table(tmp_path / "table.txt", **options)
    np.testing.assert_array_equal(table, [[0.5, -0.1], [2, -0.25]])


@pytest.mark.parametrize("line", ["2,5;-0,25", "2", "2 n/a", "-0.25 2", "total 3"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "table.txt").write_text(f"time head\n0.5 -0.1\n{line}\n")
    with pytest.raises(ValueError, match="line 3"):
        pumping_test.read_table(tmp_path / "table.txt")


@pytest.mark.parametrize("time", ["inf", "#DIV/0!", "about 0.5", "NA"])
def test_a_spoilt_first_reading_is_not_taken_for_a_title(tmp_path, time):
    (tmp_path / "table.txt").write_text(f"time,head\n{time},-0.1\n2,-0.25\n")
    with pytest.raises(ValueError, match="line 2"):
        pumping_test.read_table(tmp_path / "table.txt")


@pytest.mark.slow
def test_pumping_test_agrees_with_the_published_fit():
    mcmc = pumping_test.main(pumping_test.read_data(public_data("pumping-test")))
    k = draws_of(mcmc)["k"]
    # A posterior mean and a least-squares fit differ by a fraction of their uncertainty.
    assert k.mean() == pytest.approx(66.09, abs=1.66 / 5)
    assert k.std() == pytest.approx(1.66, rel=0.1)
    assert diagnose(mcmc).ok


@pytest.mark.slow
def test_pumping_test_cannot_be_fitted_at_a_millimetre():
    mcmc = run(
        pumping_test.model, *pumping_test.read_data(public_data("pumping-test")), 0.001, draws=500
    )
    report = diagnose(mcmc)
    assert report.sites["head"].misfit == pytest.approx(50, rel=0.05)
    assert "'head': the data cannot be fitted" in report.findings[0].message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lynx-hare", "ar5"])
def test_posteriordb(name):
    data, reference = real_data.read_posteriordb(public_data(name))
    model = (
        real_data.ar5(data)
        if name == "ar5"
        else real_data.lynx_hare(data, real_data.by_runge_kutta)
    )
    draws = real_data.as_columns(
        draws_of(run(ManifoldConstraint(model, lift="y"), draws=2000)), reference
    )
    assert_mean(draws, reference["mean"].to_numpy(), error=reference["published_mcse"].to_numpy())
