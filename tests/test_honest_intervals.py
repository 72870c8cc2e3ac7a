"""Flaws that real tables have must leave the estimators' uncertainty honest."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

from ngld_nb.estimators import BayesianMLPClassifier, BayesianMLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")
ROWS = 200


def curve(x):
    return np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2


def flawed(flaw):
    """Inputs and targets to train on, and 1,000 more of each."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(ROWS + 1000, 60 if flaw == "wide" else 4))
    noise = generator.normal(size=len(x))
    y = curve(x) + 0.4 * noise
    train = np.arange(30 if flaw == "wide" else ROWS)
    if flaw == "outliers":
        y += 100 * generator.normal(size=len(x)) * (generator.random(len(x)) < 0.02)
    elif flaw == "rounded":
        y = y.round()
    elif flaw == "mostly zero":
        y = y.clip(min=0.2) - 0.2
    elif flaw == "noise":
        y = noise
    elif flaw == "constant column":
        x[:, 3] = 7
    elif flaw == "repeated":
        train = generator.choice(train, 3 * ROWS)
    return x[train], y[train], x[ROWS:], y[ROWS:]


FLAWS = ["outliers", "rounded", "mostly zero", "noise", "constant column", "repeated", "wide"]


@pytest.mark.parametrize("flaw", FLAWS)
def test_intervals_hold_and_a_longer_run_is_no_worse(flaw):
    x, y, x_new, y_new = flawed(flaw)
    scores = []
    for steps in (4000, 24_000):
        model = BayesianMLPRegressor(steps=steps, random_state=0).fit(x, y)
        low, high = model.predict_interval(x_new).T
        assert 0.9 < np.mean((low <= y_new) & (y_new <= high)) < 0.995
        scores.append(-model.posterior_.predict(x_new).log_prob(y_new).mean())
    assert scores[1] < scores[0] + 0.1


@pytest.mark.parametrize("seed", [1, 2])
def test_a_wide_table_gets_intervals_little_wider_than_its_targets(seed):
    """Its 30 rows teach next to nothing, so ±1.96 standard deviations would be right."""
    x, y, x_new, _ = flawed("wide")
    model = BayesianMLPRegressor(steps=4000, random_state=seed).fit(x, y)
    low, high = model.predict_interval(x_new[:100]).T
    assert 1 < np.mean(high - low) / (2 * 1.96 * y.std()) < 1.3


@pytest.mark.parametrize(("columns", "copies"), [(4, 1), (100, 1), (4, 5)])
def test_random_labels_get_even_odds(columns, copies):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(1100, columns)), generator.integers(2, size=1100)
    train = np.tile(np.arange(100), copies)
    model = BayesianMLPClassifier(steps=4000, random_state=0).fit(x[train], y[train])
    assert log_loss(y[100:], model.predict_proba(x[100:])) < np.log(2) + 0.05


def test_rows_that_repeat_because_they_describe_a_group_all_count():
    generator = np.random.default_rng(0)
    shops, shop = generator.normal(size=(10, 4)), generator.integers(10, size=1000)
    chance = np.where(np.arange(10) % 2, 0.9, 0.1)
    sold = generator.random(1000) < chance[shop]
    model = BayesianMLPClassifier(steps=1000, random_state=0).fit(shops[shop], sold)
    np.testing.assert_allclose(model.predict_proba(shops)[:, 1], chance, atol=0.12)


def test_a_code_for_a_missing_value_is_pointed_out():
    x, y, _, _ = flawed("none")
    x[0, 2] = 999_999_999
    with pytest.warns(UserWarning, match="column 2 has a value so far"):
        BayesianMLPRegressor(steps=200).fit(x, y)


def test_columns_that_were_all_constant_change_nothing():
    model = BayesianMLPRegressor(steps=200, random_state=0).fit(np.ones((50, 2)), np.arange(50))
    seen, unseen = model.predict_interval([[1, 1], [100, -5]])
    np.testing.assert_allclose(seen, unseen)
