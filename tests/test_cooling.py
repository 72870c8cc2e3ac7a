"""Cold chains and optimised weights under the default prior."""

from unittest.mock import patch

import pytest
from helpers import assert_resumes
from sklearn.datasets import load_digits, make_friedman1
from torch import nn

from ngld_nb import fit
from ngld_nb.methods import cooling
from ngld_nb.posterior import planning

pytestmark = pytest.mark.filterwarnings("ignore:With .* (optimised|cold) weights")
QUICK = {"steps": 1000, "chains": 1, "samples": 20, "progress": False}
COLD = [{"temperature": 0.1}, {"method": "map"}]


def mlp(inputs, outputs, depth=3, width=32):
    sizes = [inputs, *(depth - 1) * [width]]
    hidden = [layer for n in sizes for layer in (nn.Linear(n, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def friedman(rows):
    x, y = make_friedman1(rows + 500, noise=1.0, random_state=3)
    return (x[:rows], y[:rows]), x[rows:], y[rows:]


@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize("options", COLD)
def test_a_deep_classifier_on_few_rows_stays_alive(options, batch_size):
    x, y = load_digits(return_X_y=True)
    post = fit(lambda: mlp(64, 10), (x[:150], y[:150]), batch_size=batch_size, **QUICK | options)
    assert post.predict(x[150:650]).report(y[150:650])["accuracy"] > 0.65


def test_the_prior_widens_where_the_pilots_own_is_too_narrow():
    x, y = load_digits(return_X_y=True)
    options = QUICK | {"method": "map", "steps": 2000}
    post = fit(lambda: mlp(64, 10, width=64), (x[::18], y[::18]), **options)
    assert post.predict(x[1::3]).report(y[1::3])["nll"] < 0.8


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("options", COLD)
def test_a_regression_neither_dies_nor_takes_its_noise_for_zero(options, depth):
    train, x, y = friedman(60)
    post = fit(lambda: mlp(10, 1, depth), train, likelihood="gaussian", **QUICK | options)
    prediction = post.predict(x)
    assert prediction.report(y)["rmse"] < 0.75 * y.std()
    assert prediction.noise_std.mean() > 0.5  # the truth is 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: mlp(10, 1), {}),
        (lambda: mlp(10, 1), {"temperature": 0.1, "prior": 1.0}),
        (lambda: mlp(10, 1), {"method": "ensemble"}),
        (lambda: nn.Linear(10, 1), {"method": "map"}),
        (mlp(10, 1), {"temperature": 0.1}),
        (lambda: mlp(10, 2), {"temperature": 0.1, "likelihood": "heteroscedastic"}),
    ],
)
def test_what_gets_no_pilot(make, options, monkeypatch):
    monkeypatch.setattr(cooling, "pilot_draws", lambda *_: pytest.fail("It ran a pilot."))
    fit(make, friedman(30)[0], **QUICK | {"steps": 100, "likelihood": "gaussian"} | options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_long_table_gets_no_pilot(monkeypatch):
    monkeypatch.setattr(cooling, "pilot_draws", lambda *_: pytest.fail("It ran a pilot."))
    options = QUICK | {"steps": 100, "method": "map", "likelihood": "gaussian"}
    fit(lambda: mlp(10, 1, depth=1), friedman(5001)[0], **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("began_with_pilot", [True, False])
def test_a_stopped_run_ends_as_it_would_have(began_with_pilot, tmp_path):
    train, x, _ = friedman(40)

    def run(**options):
        options |= QUICK | {"steps": 400, "temperature": 0.3}
        return fit(lambda: mlp(10, 1), train, likelihood="gaussian", **options).draws(x[:5])

    def in_the_cold(method, state):
        return method.target.temperature < 1 and state["step"] == 40

    no_pilot = patch.object(planning, "needs_pilot", return_value=False)
    assert_resumes(run, tmp_path, None if began_with_pilot else no_pilot, in_the_cold)
