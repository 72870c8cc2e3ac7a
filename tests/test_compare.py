"""`compare` and its plot, `conformal`, `to_arviz` and the risk–coverage curve."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Custom, X, Y, mlp, quick
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from ngld_nb import Batch, Posterior, compare, metrics
from ngld_nb.methods.swag import SWAG
from ngld_nb.optim import Diverged
from ngld_nb.plots import plot_comparison
from ngld_nb.posterior import comparison

TRAIN, TEST = (X[:120], Y[:120]), (X[120:], Y[120:])
SHORT = {"steps": 200, "samples": 10, "chains": 2, "progress": False}


def test_every_method_gets_the_scores_of_its_own_fit():
    table = compare(mlp, TRAIN, test=TEST, ood=0.01 * X, temperature=0.5, dropout=0.3, **SHORT)
    assert list(table.index) == ["langevin", "ensemble", "laplace", "swag", "dropout"]
    assert table.notna().all(axis=None) and (table.seconds > 0).all()
    for method, own in [("langevin", {"temperature": 0.5}), ("dropout", {"dropout": 0.3})]:
        post = quick(mlp, TRAIN, method=method, **SHORT, **own)
        probs, row = post.predict(TEST[0]).probs, table.loc[method]
        for score in ("accuracy", "nll", "ece", "aurc"):
            assert row[score] == pytest.approx(getattr(metrics, score)(probs, TEST[1]), abs=1e-6)
        unfamiliar = post.predict(0.01 * X).probs
        assert row.ood_auroc == pytest.approx(metrics.ood_auroc(probs, unfamiliar), abs=1e-3)
    np.testing.assert_allclose(table.nll_diff, table.nll - table.nll["langevin"])


def test_the_error_of_a_difference_is_the_paired_one():
    y = X[:, 0] + 0.5 * torch.randn(200)
    train, options = (X[:60], y[:60]), SHORT | {"likelihood": "gaussian", "prior": 1}
    methods = "Ensemble, swag"
    table = compare(lambda: mlp(4, 1), train, test=(X[60:], y[60:]), methods=methods, **options)
    posts = (quick(lambda: mlp(4, 1), train, method=name, **options) for name in table.index)
    first, second = (post.predict(X[60:]).log_prob(y[60:]) for post in posts)
    paired = float((first - second).std() / 140**0.5)
    assert table.nll_diff_se["swag"] == pytest.approx(paired, rel=4 / 400**0.5)
    assert {"rmse", "coverage", "width"} < set(table) and paired < 0.6 * table.nll_se["swag"]


def test_seeds_add_their_scatter():
    options = SHORT | {"test": TEST, "methods": ["swag"]}
    both = compare(mlp, TRAIN, seeds=2, seed=5, **options).iloc[0]
    first, second = (compare(mlp, TRAIN, seed=seed, **options).iloc[0] for seed in (5, 6))
    assert both.nll == pytest.approx((first.nll + second.nll) / 2) and first.nll != second.nll
    values = np.array([[[[1.0], [0.7], [1.3]], [[3.0], [2.7], [3.3]]]])
    assert comparison.mean_and_error(values)[1].item() == pytest.approx((0.18 + 1) ** 0.5)


def test_every_form_of_test_rows_gives_the_same_table():
    forms = [TEST, Batch(*TEST), TensorDataset(*TEST), DataLoader(TensorDataset(*TEST), 7)]
    forms.append((TEST[0].numpy(), pd.Series(TEST[1].numpy())))
    first, *rest = (compare(mlp, TRAIN, test=form, methods="swag", **SHORT) for form in forms)
    for table in rest:
        np.testing.assert_allclose(table[["nll", "nll_se"]], first[["nll", "nll_se"]], rtol=1e-4)


def test_pixels_are_scored_without_the_ignored_ones():
    x, y = X.reshape(50, 4, 4).mT, Y.reshape(50, 4).clone()
    y[::3, 0] = -100
    options = SHORT | {"method": "swag"}
    table = compare(lambda: nn.Conv1d(4, 2, 1), (x, y), test=(x, y), methods={"a": options})
    report = quick(lambda: nn.Conv1d(4, 2, 1), (x, y), **options).predict(x).report(y)
    for score in ("accuracy", "nll", "ece"):
        assert table[score]["a"] == pytest.approx(report[score], abs=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"methods": ["swag", "laplase"]}, ValueError, "Unknown method 'laplase'"),
        ({"methods": []}, ValueError, "methods is empty"),
        ({"methods": {"a": {}, "b": {"step": 9}}}, TypeError, "'step'"),
        ({"method": "swag"}, ValueError, "takes methods="),
        ({"methods": "swag", "temperature": 0.1}, ValueError, "None of these methods takes temp"),
        ({"seeds": 0}, ValueError, "seeds must be"),
        ({"test": (X, Y[:5])}, ValueError, "In test: x has 200 rows but y has 5"),
        ({"test": Batch(X)}, ValueError, "test has no targets"),
        ({"test": X}, ValueError, "test has no targets"),
        (
            {
                "test": DataLoader(
                    TensorDataset(X, Y), 9, sampler=RandomSampler(X, replacement=True)
                )
            },
            ValueError,
            "In test: .*shuffles",
        ),
    ],
)
def test_a_mistake_is_found_before_any_fit(options, error, words):
    with pytest.raises(error, match=words):
        compare(lambda: pytest.fail("a model was built"), TRAIN, **{"test": TEST} | options)


def test_a_label_that_names_a_method_runs_it():
    calls = comparison.contenders({"Laplace": {}, "cold": {}, "mine": "swag"}, {})
    assert [call["method"] for call in calls.values()] == ["Laplace", "langevin", "swag"]


def test_a_resample_without_the_rare_class_has_no_auc():
    rows = torch.cat([X[:, :2].sum(1).argsort()[:60], X[:, :2].sum(1).argmax()[None]])
    (row,) = compare(mlp, TRAIN, test=(X[rows], Y[rows]), methods="swag", **SHORT).itertuples()
    assert (row.auc, row.auc_se) == (1, 0)


def test_a_run_that_diverges_loses_no_other(monkeypatch):
    def diverge(*_):
        raise Diverged("It blew up.")

    monkeypatch.setattr(SWAG, "advance", diverge)
    with pytest.warns(UserWarning, match="swag: It blew up"):
        table = compare(mlp, TRAIN, test=TEST, methods=["dropout", "swag"], **SHORT)
    assert table.accuracy["dropout"] > 0.9 and np.isnan(table.accuracy["swag"])
    figure = plot_comparison(table.rename({"swag": r"$\oops$"}))
    figure.canvas.draw()
    assert [ax.get_xlabel()[:3] for ax in figure.axes] == ["Acc", "NLL", "ECE", "Sec"]
    plt.close(figure)


def fixed(outputs, likelihood, **options):
    """A posterior of one untrained network, which is wrong about every target."""
    post = Posterior(mlp(4, outputs), likelihood, **options)
    post.collect()
    return post


def test_conformal_sets_cover_with_a_wrong_model():
    x, y = torch.randn(8000, 4), torch.randint(5, (8000,))
    sets = fixed(5, "categorical").conformal(TensorDataset(x[:4000], y[:4000]), level=0.7)(x[4000:])
    assert sets.shape == (4000, 5) and sets.dtype == torch.bool
    assert abs(sets[range(4000), y[4000:]].float().mean() - 0.7) < 4 * (2 * 0.21 / 4000) ** 0.5


def test_conformal_sets_for_several_labels():
    x, y = torch.randn(4000, 4), torch.randint(2, (4000, 3))
    sets = fixed(3, "bernoulli").conformal(x[:2000], y[:2000], level=0.8)(x[2000:])
    covered = sets.gather(2, y[2000:, :, None]).float().mean()
    assert abs(covered - 0.8) < 4 * (2 * 0.16 / 2000) ** 0.5


def test_each_column_gets_its_own_conformal_interval():
    x, y = torch.randn(4000, 4), torch.randn(4000, 2) * torch.tensor([0.3, 30])
    low, high = fixed(2, "gaussian", noise_std=1).conformal(x[:2000], y[:2000])(x[2000:])
    covered = ((low <= y[2000:]) & (y[2000:] <= high)).float().mean(0)
    assert (covered - 0.9).abs().max() < 4 * (2 * 0.09 / 2000) ** 0.5


def test_conformal_counts_keep_their_ties():
    x, y = torch.randn(1000, 4), torch.poisson(torch.full((1000, 1), 4.0))
    low, high = fixed(1, "poisson").conformal(x, y)(x)
    assert ((low <= y) & (y <= high)).sum() >= 901


@pytest.mark.parametrize(
    ("rows", "level", "words"),
    [
        ((X[:8], Y[:8]), 0.9, "at least 9 calibration rows, and there are 8"),
        ((X, Y), 90, "level must be .* below 1"),
        ((X,), 0.9, "needs the targets"),
        ((X, Y[:5]), 0.9, "200 rows but labels has 5"),
    ],
)
def test_conformal_refusals(rows, level, words):
    with pytest.raises(ValueError, match=words):
        fixed(2, "categorical").conformal(*rows, level=level)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_arviz_gets_the_draws_and_likelihoods_in_the_units_of_y(likelihood):
    y, outputs = (Y, 2) if likelihood == "categorical" else (500 + 30 * X[:, :2].sin().sum(1), 1)
    post = quick(lambda: mlp(4, outputs), (X, y), likelihood=likelihood)
    tree = post.to_arviz(TensorDataset(X, y))
    np.testing.assert_array_equal(tree["posterior"]["output"], post.draws(X))
    each = torch.tensor(tree["log_likelihood"]["y"].values).flatten(0, 1)
    mixed = each.logsumexp(0) - np.log(20)
    torch.testing.assert_close(mixed, post.predict(X).log_prob(y), rtol=0, atol=1e-3)
    drawn, observed = (tree[group]["y"] for group in ("posterior_predictive", "observed_data"))
    assert drawn.dims[2:] == observed.dims and abs(drawn - observed).mean() < observed.std() / 2
    assert az.rhat(tree)["output"].shape == (200, outputs)
    assert not hasattr(post.to_arviz(X), "log_likelihood") and hasattr(tree, "log_likelihood")
    with pytest.raises(ValueError, match="x has 200 rows but y has 9"):
        post.to_arviz(X, y[:9])


def test_the_risk_is_that_of_the_surest_rows():
    probs, labels = torch.randn(50, 4).softmax(1), torch.randint(4, (50,))
    coverage, risk = metrics.risk_coverage(probs, labels)
    surest = probs.amax(1).argsort(descending=True)[:20]
    assert coverage[19] == 0.4
    assert risk[19] == pytest.approx(1 - metrics.accuracy(probs[surest], labels[surest]))


def test_a_tangent_that_leaves_the_likelihoods_range_is_explained_and_stops_no_other_method(
    monkeypatch,
):
    monkeypatch.setattr(
        "torch.distributions.Distribution._validate_args", False
    )  # as compiling does

    def make():
        return Custom(lambda m, x: m.net(x).softmax(1), net=mlp())

    options = SHORT | {"likelihood": lambda f: torch.distributions.Categorical(probs=f)}
    with pytest.warns(UserWarning, match="linearises the model") as doubts:
        post = quick(make, TRAIN, method="laplace", **options)
    assert len(doubts) == 1 and (post.draws(X) < 0).any()
    for use in post.predict, post.diagnose, post.to_arviz:
        with pytest.raises(ValueError, match="Move any softplus, exp or softmax"):
            use(X)
    with pytest.warns(UserWarning, match="laplace has no scores"):
        table = compare(make, TRAIN, test=TEST, ood=X, methods="laplace,ensemble", **options)
    assert table.nll.isna().tolist() == table.nll_diff.isna().tolist() == [True, False]
    assert plot_comparison(table, "nll").axes[0].lines[-1].get_xdata()[0] == table.nll["ensemble"]
