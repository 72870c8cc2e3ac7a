"""Targets of which some are NaN: they count for nothing, in the fit and in every score."""

import math
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributions import Binomial, Gamma, Independent, Normal
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Batch, compare, fit
from ngld_nb.compiled import compiled
from ngld_nb.target import assemble
from ngld_nb.target.baseline import constant_score
from ngld_nb.target.curvature import layer_terms
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.priors import NOISE
from ngld_nb.target.starts import Maker

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.* targets are NaN")
SHORT = {"steps": 400, "chains": 2, "samples": 20, "progress": False}
SCALES = torch.tensor([1.0, 50.0, 0.01])


def assays(rows, seed=0):
    """x; three targets in very different units; and those with gaps in the last two."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 3, generator=generator)
    y = SCALES * (5 + x + 0.3 * torch.randn(rows, 3, generator=generator))
    is_known = torch.rand(rows, 3, generator=generator) < torch.tensor([1.0, 0.6, 0.3])
    return x, y, y.where(is_known, math.nan)


X, _, Y = assays(200)
X_NEW, WHOLE_NEW, Y_NEW = assays(600, seed=1)


def line(outputs=3):
    return lambda: nn.Linear(3, outputs)


@cache
def fitted():
    return fit(line(), (X, Y), likelihood="gaussian", **SHORT)


def assert_learnt(post):
    errors = (post.predict(X_NEW).mean - WHOLE_NEW).square().mean(0).sqrt() / SCALES
    assert errors.max() < 0.45  # the noise is 0.3, and a constant has 1.04


def test_each_output_has_the_posterior_of_its_own_known_rows():
    y = Y[:40] / SCALES - 5
    options = {"prior": 2.0, "chains": 40, "steps": 600, "samples": 1, "progress": False}
    layer = nn.Linear(3, 3, bias=False)
    post = fit(layer, (X[:40], y), likelihood=lambda f: Normal(f, 1.0), **options)
    weights = post.draws(torch.eye(3))[:, 0]
    for column, known in enumerate(y.isfinite().T):
        x = X[:40][known]
        precision = x.T @ x + torch.eye(3) / 4
        mean = torch.linalg.solve(precision, x.T @ y[known, column])
        z = (weights[..., column] - mean) @ torch.linalg.cholesky(precision)
        assert z.mean(0).abs().max() < 4 / 40**0.5
        assert abs(z.square().mean() - 1) < 4 * (2 / 120) ** 0.5


@pytest.mark.parametrize("name", ["gaussian", "student", "heteroscedastic", "robust", "poisson"])
def test_the_compiled_gradient_leaves_them_out_too(name):
    y = (Y / SCALES).abs().round()
    maker = Maker(line(6 if name in ("heteroscedastic", "robust") else 3), None, 0)
    problem = assemble(maker, (X, y), likelihood_of(name), chains=2, batch_size=None)
    general, weights = problem.target, problem.weights
    fast = compiled(general, weights, True, 1)
    assert fast is not general
    found, expected = (t.gradient(weights, t.data.batch(0)) for t in (fast, general))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_curvature_counts_only_the_known_ones():
    problem = assemble(
        Maker(line(), None, 0), (X, Y), likelihood_of("gaussian"), chains=1, batch_size=None
    )
    terms = layer_terms(problem.target, problem.weights, problem.target.data.batch(0))
    assert terms.squares[NOISE].tolist() == (2 * Y.isfinite().sum(0)).tolist()
    assert (terms.layers[0][1][:, 0] != 0).equal(Y.isfinite())


@pytest.mark.parametrize("method", ["hmc", "map", "ensemble", "laplace", "swag", "dropout"])
def test_every_method_learns_from_them(method):
    options = SHORT | {"method": method, "dropout": 0.01 if method == "dropout" else None}
    assert_learnt(fit(line(), (X, Y), likelihood="gaussian", **options))


@pytest.mark.parametrize("likelihood", ["student", "robust"])
def test_a_target_that_many_batches_lack_is_scaled_and_learnt(likelihood):
    y = Y.clone()
    y[140:, 2] = math.nan
    model = line(6 if likelihood == "robust" else 3)
    assert_learnt(fit(model, (X, y), likelihood=likelihood, batch_size=8, **SHORT | {"steps": 800}))


def test_the_noise_and_the_units_are_those_of_the_known_ones():
    noise = fitted().predict(X_NEW).noise_std.mean((0, 1)) / SCALES
    assert ((noise / 0.3 - 1).abs() < 4 / (2 * Y.isfinite().sum(0)).sqrt()).all()
    units = fitted()._samples.header.units
    torch.testing.assert_close(units.y_mean, Y.nanmean(0))
    torch.testing.assert_close(units.y_std, torch.tensor(np.nanstd(Y.numpy(), 0)))


def test_scores_are_over_the_known_ones():
    prediction, known = fitted().predict(X_NEW), Y_NEW.isfinite()
    low, high = prediction.interval()
    each = Normal(prediction.samples, prediction.noise_std).log_prob(WHOLE_NEW) * known
    expected = {
        "rmse": (prediction.mean - WHOLE_NEW)[known].square().mean().sqrt(),
        "nll": math.log(len(each)) - each.sum(2).logsumexp(0).mean(),
        "coverage": ((low < WHOLE_NEW) & (high > WHOLE_NEW))[known].float().mean(),
        "width": (high - low)[known].mean(),
    }
    expected = pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-4)
    assert prediction.report(Y_NEW) == expected
    table = compare(
        line(), (X, Y), test=(X_NEW, Y_NEW), methods="langevin", likelihood="gaussian", **SHORT
    )
    assert table.loc["langevin", ["rmse", "nll", "coverage", "width"]].to_dict() == expected
    logs = fitted().to_arviz(X_NEW, Y_NEW)["log_likelihood"]["y"].values.reshape(len(each), -1)
    torch.testing.assert_close(torch.tensor(logs), each.sum(2), rtol=1e-3, atol=1e-3)


def test_the_score_to_beat_is_over_the_known_ones():
    y = Y.double()
    law = Normal(y.nanmean(0), torch.tensor(np.nanstd(y.numpy(), 0)), validate_args=False)
    found = constant_score(likelihood_of("gaussian"), [0 * X], [y])
    torch.testing.assert_close(found, law.log_prob(y).nansum(1), rtol=0, atol=0.01)
    each_known = math.log(1.09 / 0.09) / 2  # what the true model gains
    gain = fitted().diagnose(X_NEW, y=Y_NEW).gain
    assert gain == pytest.approx(each_known * float(Y_NEW.isfinite().sum()) / 600, rel=0.1)


def test_the_gain_counts_targets_that_the_first_batch_lacks():
    y = WHOLE_NEW.clone()
    y[:100, 1:] = y[100:, 0] = y[101:, 2] = math.nan  # the last column has one value
    gain = fitted().diagnose(X_NEW, 50, y=y).gain
    assert gain == pytest.approx(math.log(1.09 / 0.09) / 2, rel=0.1)


def test_sequences_of_several_lengths_may_have_gaps():
    batches = []
    for length in (4, 6, 9):
        x = torch.randn(20, length, 1)
        y = 2 * x[..., 0] + 0.1 * torch.randn(20, length)
        y[::2, -2:] = math.nan
        batches.append((x, y))
    loader = DataLoader(batches, batch_size=None, shuffle=True)
    post = fit(
        lambda: nn.Sequential(nn.Linear(1, 1), nn.Flatten()), loader, likelihood="gaussian", **SHORT
    )
    assert post.predict(x).report(y)["rmse"] < 0.13


def test_each_column_may_have_a_support_of_its_own():
    def law(f):
        return Binomial(torch.tensor([2.0, 100.0, 100.0]), logits=f)

    y = law(X).sample().where(Y.flip(1).isfinite(), math.nan)
    post = fit(line(), (X, y), likelihood=law, **SHORT)
    assert (post.draws(X).mean((0, 1)) - X).square().mean() < 0.1


def test_conformal_ranks_each_target_among_its_own_known_values():
    low, high = fitted().conformal(X_NEW, Y_NEW, level=0.8)(X_NEW)
    margin = 1e-5 * SCALES
    inside = ((low - margin <= Y_NEW) & (high + margin >= Y_NEW)).sum(0)
    assert inside.tolist() == [math.ceil(0.8 * (n + 1)) for n in Y_NEW.isfinite().sum(0).tolist()]
    with pytest.raises(ValueError, match="at least 19 known values of every target"):
        fitted().conformal(X_NEW[:30], Y_NEW[:30], level=0.95)


def test_pixels_that_are_never_measured_share_the_scale_of_the_others():
    x = torch.randn(30, 1, 6, 6)
    y = 100 + 10 * x + torch.randn_like(x)
    y[..., :2] = math.nan
    post = fit(lambda: nn.Conv2d(1, 1, 1), (x, y), likelihood="gaussian", **SHORT)
    prediction = post.predict(x)
    assert (prediction.mean - 100 - 10 * x).abs().max() < 1
    assert 0.85 < prediction.report(y)["coverage"] < 0.99


def test_an_own_likelihood_that_cannot_give_a_zero_takes_them():
    def law(f):
        return Gamma(20.0, 20 / f.exp())

    y = law(X).sample().where(Y.isfinite(), math.nan)
    post = fit(line(), (X, y), likelihood=law, **SHORT)
    assert (post.predict(X).mean.log() - X).square().mean() < 0.01


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, np.ma.masked_invalid(Y.numpy())),
        lambda: (X, pd.DataFrame(Y.numpy(), columns=list("abc"))),
        lambda: (X, pd.DataFrame(Y.numpy(), columns=list("abc")).convert_dtypes()),
        lambda: DataLoader(TensorDataset(X, Y), 32, shuffle=True),
    ],
    ids=["masked", "table", "nullable table", "loader"],
)
def test_they_are_counted_once_however_they_come(data):
    with warnings.catch_warnings(record=True, action="always") as heard:
        post = fit(line(), data(), likelihood="gaussian", validation=(X_NEW, Y_NEW), **SHORT)
    count = int(Y.isnan().sum())
    assert [str(doubt.message).split(",")[0] for doubt in heard] == [
        f"{count} of the 600 targets are NaN"
    ]
    assert_learnt(post)


def changed(place, value, y=Y):
    y = y.clone()
    y[place] = value
    return y


@pytest.mark.parametrize(
    ("y", "likelihood", "words"),
    [
        (changed(7, math.nan), "gaussian", "row 7.*every row needs a target"),
        (changed((7, 1), math.inf), "gaussian", "row 7.*Only NaN may mark a gap"),
        (changed((..., 1), math.nan), "gaussian", r"y\[:, 1\] is missing in every row"),
        (Y, lambda f: Independent(Normal(f, 1.0), 1), "Independent distribution cannot leave"),
        (0 * Y, "bernoulli", "-100 where a label is missing, and has nan"),
        (0 * Y + 0.5, "poisson", "must hold counts"),
    ],
    ids=["a whole row", "infinite", "a whole column", "joint", "labels", "not counts"],
)
def test_what_cannot_be_left_out_is_refused(y, likelihood, words):
    with pytest.raises(ValueError, match=words):
        fit(line(), (X, y), likelihood=likelihood, **SHORT)


class Neighbours(nn.Linear):
    def forward(self, x, edges, labelled=slice(None)):
        return super().forward(edges @ x)[labelled]


@pytest.mark.parametrize("form", [torch.as_tensor, lambda y: pd.DataFrame({"price": y})])
def test_unlabelled_nodes_are_refused_with_advice_that_works(form):
    edges = torch.eye(200).roll(100, 0)  # each labelled node's neighbour is unlabelled
    y = edges @ X[:, 0] + 0.1 * torch.randn(200)
    labelled = torch.arange(200) < 100
    options = SHORT | {"likelihood": "gaussian"}
    marked = Batch((X, edges), form(y.where(labelled, math.nan)))
    with pytest.raises(
        ValueError, match=r"nothing but NaN in row 100.*output\[labelled\]"
    ) as error:
        fit(lambda: Neighbours(3, 1), marked, **options)
    assert "Only NaN" not in str(error.value)
    post = fit(lambda: Neighbours(3, 1), Batch((X, edges, labelled), y[labelled]), **options)
    assert post.predict(Batch((X, edges, ~labelled))).report(y[~labelled])["rmse"] < 0.15


@pytest.mark.parametrize("known", [1, 3, 4])
def test_a_target_with_too_few_values_for_its_noise_is_named(known, recwarn):
    x, y = torch.randn(20, 1), torch.randn(20, 3)
    y[known:, 2] = torch.nan
    fit(lambda: nn.Linear(1, 3), (x, y), likelihood="gaussian", steps=100, chains=1, progress=False)
    assert any("y[:, 2] has fewer than 4" in str(each.message) for each in recwarn) == (known < 4)
