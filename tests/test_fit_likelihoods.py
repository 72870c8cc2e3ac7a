"""What each likelihood predicts, in which shape and units; and the choice of temperature."""

import math
import pickle
import warnings
from contextlib import nullcontext

import pytest
import torch
from helpers import X, Y, mlp, quick
from scipy import stats
from torch import distributions, nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior, fit
from ngld_nb.target import assemble
from ngld_nb.target.curvature import FEW_OUTPUTS, layer_terms, slopes_for
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.starts import Maker

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_label_for_each_pixel():
    images = torch.randn(40, 3, 6, 3)  # as many classes as columns
    labels = images.argmax(1)
    labels[:, 0] = -100
    post = quick(lambda: nn.Conv2d(3, 3, 1), (images, labels))
    found = post.predict(images)
    torch.testing.assert_close(found.probs, post.draws(images).softmax(3).mean((0, 1)))
    assert found.mutual_information.shape == (40, 6, 3) and found.log_prob(labels).shape == (40,)
    assert found.report(labels)["accuracy"] > 0.95 and post.diagnose(images).rhat > 0


def test_a_label_for_each_token_in_batches_of_any_length():
    def padded(rows):
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return tokens, (tokens % 3).where(tokens > 0, -100)

    sentences = [torch.randint(1, 7, (2 + i % 9,)) for i in range(60)]
    loader = DataLoader(sentences, 10, shuffle=True, collate_fn=padded)
    post = quick(lambda: nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 3)), loader)
    tokens, labels = padded(sentences[:2])  # as many tokens as classes
    assert post.predict(tokens).probs.shape == (2, 3, 3)
    assert post.predict(tokens).report(labels)["accuracy"] == 1
    ragged = DataLoader(sentences, 4, collate_fn=padded)
    assert post.predict(ragged).report(padded(sentences)[1])["accuracy"] == 1
    with pytest.raises(ValueError, match="Pad all inputs"):
        post.draws(ragged)


def test_ignored_labels_count_for_nothing():
    labels = Y.where(torch.arange(200) < 100, -100)
    options = {"method": "map", "prior": 0.3, "steps": 600, "standardise": False}
    ignored = quick(lambda: nn.Linear(4, 2), (X, labels), **options)
    dropped = quick(lambda: nn.Linear(4, 2), (X[:100], Y[:100]), **options)
    torch.testing.assert_close(ignored.draws(X), dropped.draws(X), rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", ["map", "laplace"])
def test_a_missing_label_leaves_the_rest_of_its_row(method):
    y = torch.bernoulli((2 * X[:, :2]).sigmoid())
    y[100:, 1] = -100
    options = {"likelihood": "bernoulli", "prior": 1.0, "steps": 1000, "standardise": False}
    options |= {"method": method, "chains": 1, "samples": 2000}
    both = quick(lambda: nn.Linear(4, 2), (X, y), **options).draws(X)[0]
    for column, rows in [(0, 200), (1, 100)]:
        alone = quick(lambda: nn.Linear(4, 1), (X[:rows], y[:rows, column]), **options).draws(X)[0]
        assert (both[..., column].mean(0) - alone[..., 0].mean(0)).abs().max() < 0.15


def test_a_mask_of_255_is_refused_with_a_cure():
    with pytest.raises(ValueError, match=r"has 255.*pass y > 0"):
        quick(lambda: nn.Linear(4, 1), (X, 255 * Y), likelihood="bernoulli")


class Censored(distributions.Distribution):
    """Of a waiting time and whether it ended. It states no support, and cannot draw."""

    def __init__(self, output):
        self.log_rate = output[:, 0]
        super().__init__(self.log_rate.shape, torch.Size([2]), validate_args=False)

    def log_prob(self, y):
        return y[:, 1] * self.log_rate - y[:, 0] * self.log_rate.exp()


class Drawing(Censored):
    def sample(self, shape=()):
        times = distributions.Exponential(self.log_rate.exp()).sample(shape)
        return torch.stack([times, torch.ones_like(times)], -1)


def test_a_distribution_of_ones_own_needs_to_draw_but_not_to_state_its_support():
    times = distributions.Exponential(X[:, 0].exp()).sample()
    y = torch.stack([times.clamp(max=1), times < 1], 1)
    post = quick(lambda: nn.Linear(4, 1), (X, y), likelihood=Drawing)
    assert (post.draws(X).mean((0, 1)) - X[:, :1]).abs().mean() < 0.2
    assert post.diagnose(X, y=y).gain > 0.1 and post.predict(X[:3]).interval()[0].shape == (3, 2)
    with pytest.raises(ValueError, match="Censored needs a sample method"):
        quick(lambda: nn.Linear(4, 1), (X, y), likelihood=Censored)


def test_a_sequence_as_long_as_its_classes_is_refused_with_a_cure():
    tokens = torch.randint(3, (50, 3))
    with pytest.raises(ValueError, match=r"Categorical\(logits=f\)"):
        quick(lambda: nn.Embedding(3, 3), (tokens, tokens))
    own = lambda f: distributions.Categorical(logits=f)  # noqa: E731
    post = quick(lambda: nn.Embedding(3, 3), (tokens, tokens), likelihood=own)
    assert post.predict(tokens).probs.argmax(2).equal(tokens)


@pytest.mark.parametrize("y", [Y, Y[:, None].bool(), (X[:, :3] > 0).double()])
def test_labels_of_zero_or_one(y):
    post = quick(lambda: mlp(4, y[0].numel()), (X, y), likelihood="bernoulli")
    found, probs = post.predict(X), post.draws(X).sigmoid().mean((0, 1)).reshape(y.shape)
    torch.testing.assert_close([found.probs, found.mean], [probs, probs])
    each = distributions.Bernoulli(probs).log_prob(y.float()).reshape(200, -1)
    torch.testing.assert_close(found.log_prob(y), each.sum(1))
    assert found.entropy.shape == y.shape and found.report(y)["accuracy"] > 0.95


def test_noise_that_varies_is_found_in_the_units_of_y():
    x = torch.randn(1000, 4)
    std = 30 * (0.7 * x[:, 1]).exp()
    y = 5000 + 100 * x[:, 0] + std * torch.randn(1000)
    post = quick(lambda: nn.Linear(4, 2), (x, y), likelihood="heteroscedastic", steps=600)
    found, draws = post.predict(x), post.draws(x).flatten(0, 1)
    assert found.std.shape == (1000,) and (found.std / std).log().abs().mean() < 0.1
    torch.testing.assert_close(
        [found.samples, found.noise_std], [draws[..., 0], draws[..., 1].exp()]
    )
    assert found.report(y)["coverage"] == pytest.approx(0.95, abs=4 * (0.05 / 1000) ** 0.5)


def test_outliers_do_not_drag_a_student_fit():
    y = X[:, 0] + 0.1 * torch.randn(200)
    y[:8] += 1000
    errors = {}
    for name in ("student", "gaussian"):
        with pytest.warns(UserWarning) if name == "gaussian" else nullcontext():
            post = quick(lambda: nn.Linear(4, 1), (X, y), likelihood=name, steps=1000)
        errors[name] = (post.predict(X).mean - X[:, 0]).abs().mean()
    assert errors["student"] < 0.5 < 5 < errors["gaussian"]


@pytest.mark.parametrize("level", [0.0, 8.0])
def test_counts_of_any_size(level):
    rate = (level + 0.5 * X[:, 0]).exp()
    y = torch.poisson(rate).long()
    post = quick(lambda: nn.Linear(4, 1), (X, y), likelihood="poisson", steps=600)
    found, rates = post.predict(X), post.draws(X).flatten(0, 1)[..., 0].double().exp()
    assert ((found.mean - rate) / rate.sqrt()).abs().mean() < 0.3
    low, high = found.interval(0.9)
    for end, p in [(low, 0.05), (high, 0.95)]:
        assert (stats.poisson.cdf(end, rates).mean(0) >= p).all()
        assert (stats.poisson.cdf(end - 1, rates).mean(0) < p).all()


def log_normal(f):
    exp = distributions.ExpTransform()
    return distributions.TransformedDistribution(distributions.Normal(f[:, 0], f[:, 1].exp()), exp)


def with_a_mean(f):
    return distributions.LogNormal(f[:, 0], f[:, 1].exp())


def test_a_drawn_target_that_overflows_leaves_the_curvature_finite():
    line = nn.Linear(4, 2)
    line.bias.data[1] = 5.0  # so that most draws are 0 or infinite
    law = likelihood_of(with_a_mean)
    problem = assemble(Maker(line, None, 0), (X, X[:, 0].exp()), law, chains=1, batch_size=None)
    terms = layer_terms(problem.target, problem.weights, problem.target.data.batch(0))
    _, delta = terms.layers[0]
    assert delta.isfinite().all() and delta.any()


def target_with(likelihood):
    maker = Maker(lambda: nn.Linear(4, 1), None, 0)
    law = likelihood_of(likelihood)
    return assemble(maker, (X, X[:, 0]), law, chains=2, batch_size=None).target


@pytest.mark.parametrize("rows", [7, FEW_OUTPUTS])
def test_each_target_gets_its_own_slope_under_each_chains_noise(rows):
    outputs, targets = torch.randn(2, rows, 1), torch.randn(5, 2, rows, 1)
    noise = torch.tensor([[0.5], [2.0]])
    slopes = slopes_for(target_with("gaussian"), outputs, noise, targets.flatten(1, 2))
    torch.testing.assert_close(slopes, (targets - outputs) / noise[:, None].square())


def test_a_likelihood_that_ties_its_rows_together_sees_one_copy_of_them():
    with pytest.warns(UserWarning, match="depends on the other rows"):
        target = target_with(lambda f: distributions.Normal(f - f.mean(), 1.0))
    outputs, targets = torch.randn(1, 7, 1), torch.randn(5, 7, 1)
    errors = targets - outputs
    expected = errors - errors.mean(1, keepdim=True)
    torch.testing.assert_close(slopes_for(target, outputs, None, targets)[:, 0], expected)


@pytest.mark.parametrize("tie", [lambda f: f.cumsum(0), lambda f: f / f.abs().max().detach()])
def test_predicting_with_such_a_likelihood_is_warned_of(tie):
    post = Posterior(nn.Linear(4, 1), lambda f: distributions.Normal(tie(f), 1.0))
    post.collect()
    with pytest.warns(UserWarning, match="depends on the other rows"):
        post.predict(X)


def test_a_mean_that_one_heavy_tail_rules_is_pointed_out():
    line, y = nn.Linear(4, 2), X[:, 0].exp()
    line.weight.data[1], line.bias.data[1] = 0, 0
    post = Posterior(line, with_a_mean)
    for _ in range(100):
        post.collect()
    with warnings.catch_warnings(action="error"):
        before = post.predict(X).report(y)
    line.bias.data[1] = 2
    post.collect()
    with pytest.warns(UserWarning, match="heavy a tail.*median"):
        after = post.predict(X).report(y)
    assert after["width"] == pytest.approx(before["width"], rel=0.5)


def test_weights_for_rows_are_refused_by_name():
    with pytest.raises(ValueError, match="Weights for rows are not supported"):
        quick(mlp, TensorDataset(X, Y, torch.rand(200)))


def test_a_distribution_without_a_mean(tmp_path):
    y = (3 + X[:, 0] + 0.3 * torch.randn(200)).exp()
    quick(lambda: nn.Linear(4, 2), (X, y), likelihood=log_normal).save(tmp_path / "post.pt")
    with pytest.raises(ValueError, match="likelihood="):
        Posterior.load(tmp_path / "post.pt", nn.Linear(4, 2))
    post = Posterior.load(tmp_path / "post.pt", nn.Linear(4, 2), likelihood=log_normal)
    found, (m, log_s) = post.predict(X), post.draws(X).flatten(0, 1).movedim(2, 0)
    mean = (m + (2 * log_s).exp() / 2).exp().mean(0)
    torch.testing.assert_close(found.mean, mean, rtol=0.02, atol=0)
    tails = stats.norm.cdf(found.interval()[1].log(), m, log_s.exp()).mean(0)
    assert abs(tails - 0.975).max() < 5 * (0.025 / 20_000) ** 0.5
    assert pickle.loads(pickle.dumps(found)).report(y)["coverage"] > 0.9


def test_a_distribution_of_vectors_far_from_zero():
    covariance = torch.tensor([[1.0, 0.9], [0.9, 1.0]])

    def joint(f):
        return distributions.MultivariateNormal(f, covariance)

    y = joint(500 + 30 * X[:, :2]).sample()
    found = quick(lambda: nn.Linear(4, 2), (X, y), likelihood=joint).predict(X)
    assert found.mean.shape == found.std.shape == found.interval()[0].shape == (200, 2)
    assert found.report(y)["nll"] == pytest.approx(joint(y).entropy()[0].item(), abs=4 / 200**0.5)


def test_a_convolution_gets_one_scale_for_all_its_pixels():
    images = torch.randn(30, 1, 8, 8)
    y = 100 + 10 * images[:, 0] + torch.randn(30, 8, 8)
    found = quick(lambda: nn.Conv2d(1, 1, 1), (images, y), likelihood="gaussian").predict(images)
    assert found.std.shape == (30, 8, 8)
    assert found.noise_std.mean().item() == pytest.approx(1, abs=0.1)


def test_auto_takes_the_temperature_that_validates_best():
    """A likelihood that is ten times too narrow is best made up for by spread, so by heat."""

    def chosen(x, y, prior, noise):
        post = quick(
            lambda: nn.Linear(x.shape[1], 1),
            (x[:30], y[:30]),
            likelihood=lambda f: distributions.Normal(f, noise),
            **{"temperature": " Auto", "validation": (x[30:], y[30:]), "prior": prior},
        )
        return post

    y = 5 * X[:, 0] + torch.randn(200)
    assert chosen(X, y, prior=5.0, noise=0.3).temperature == 1
    wide = X.repeat(1, 5) + 0.02 * torch.randn(200, 20)  # so many weights make it too unsure
    cold = chosen(wide, y, prior=100.0, noise=3.0)
    assert cold.temperature < 1 and f"temperature {cold.temperature:g}" in repr(cold)
    assert "tempered posterior" in cold.diagnose(wide).verdict


def test_counts_in_the_millions():
    x = torch.randn(200, 1)
    y = torch.poisson(5e6 * (0.3 * x[:, 0].double()).exp())
    options = {"likelihood": "poisson", "steps": 2000, "progress": False}
    report = fit(lambda: nn.Linear(1, 1), (x, y), **options).predict(x).report(y)
    assert report["coverage"] > 0.9
    assert report["nll"] == pytest.approx((2 * math.pi * math.e * y).log().mean() / 2, abs=0.25)
