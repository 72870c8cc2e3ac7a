"""A model has learnt something only if it beats every way to ignore its inputs."""

import math

import pytest
import torch
from helpers import X, quick
from test_verdict import around
from torch import nn

from ngld_nb import Posterior, fit
from ngld_nb.target.baseline import constant_score
from ngld_nb.target.likelihoods import likelihood_of


def blind(output, likelihood, noise=None):
    """A posterior that gives `output` whatever its input."""
    layer = nn.Linear(4, output.numel())
    layer.weight.data.zero_()
    layer.bias.data = output.flatten()
    post = Posterior(
        nn.Sequential(layer, nn.Unflatten(1, output.shape)), likelihood, noise_std=noise
    )
    post.collect()
    return post


def test_channels_that_differ_in_mean_and_scale_are_nothing_learnt():
    mean, scale = torch.tensor([[0.0, 10, 20], [0.1, 1, 10]])[:, None].expand(2, 4, 3)
    y = mean + scale * torch.randn(200, 4, 3)
    found = blind(mean, "gaussian", scale).diagnose(X, y=y)
    assert "learnt" in found.failed and abs(found.gain) < 0.1


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "poisson"])
def test_a_pattern_that_all_rows_share_is_nothing_learnt(likelihood):
    pattern = torch.randn(2, 5, 6)
    laws = {
        "categorical": torch.distributions.Categorical(logits=pattern.movedim(0, -1)),
        "bernoulli": torch.distributions.Bernoulli(logits=pattern),
        "poisson": torch.distributions.Poisson(pattern.exp()),
    }
    found = blind(pattern, likelihood).diagnose(X, y=laws[likelihood].sample([200]))
    assert "learnt" in found.failed and abs(found.gain) < 0.2


@pytest.mark.parametrize("rows", [4, 5, 12])
def test_a_few_large_images_do_not_flatter_the_constant(rows):
    model, images = nn.Conv2d(1, 1, 1), torch.randn(rows, 1, 40, 40)
    model.weight.data.fill_(0.2)
    y = model(images).detach() + 0.5 * torch.randn_like(images)
    truth = 1600 * math.log(1 + (0.2 / 0.5) ** 2) / 2
    post = around(model, biases=torch.zeros(4, 10))
    found = post.diagnose(images, y=y)
    assert "learnt" not in found.failed and found.gain == pytest.approx(truth, rel=0.25)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("method", ["langevin", "ensemble"])
def test_targets_that_never_vary_do_not_hide_what_was_learnt(method):
    y = torch.cat([X[:, :1] + 0.3 * torch.randn(200, 1), torch.ones(200, 6)], 1)
    options = {"likelihood": "gaussian", "method": method, "steps": 600}
    with pytest.warns(UserWarning, match="6 of the 7 targets in a row never vary"):
        post = quick(lambda: nn.Linear(4, 7), (X, y), **options)
    truth = math.log(1 + 1 / 0.3**2) / 2
    assert post.diagnose(X, y=y).gain == pytest.approx(truth, abs=0.4)


def test_targets_that_never_vary_are_nothing_learnt():
    y = torch.cat([torch.randn(400, 1), torch.ones(400, 10)], 1)
    with pytest.warns(UserWarning, match="no better than ignoring"):
        post = quick(lambda: nn.Linear(4, 11), (X, y[:200]), likelihood="gaussian", steps=600)
    found = post.diagnose(X, y=y[200:])
    assert "learnt" in found.failed and abs(found.gain) < 0.1


def test_a_sure_classifier_on_batches_is_not_called_useless(recwarn):
    """Rare features are large once standardised, and the chain strays from the rows with one."""
    y = torch.arange(1500) % 2
    common = torch.randn(1500, 5) + 3 * y[:, None]
    x = torch.cat([common, (torch.rand(1500, 90) < 0.003).float()], 1)

    def make():
        return nn.Sequential(nn.Linear(95, 16), nn.ReLU(), nn.Linear(16, 2))

    options = {"steps": 600, "chains": 2, "batch_size": 32, "prior": 3, "progress": False}
    post = fit(make, (x[:1000], y[:1000]), **options)
    assert post.predict(x[1000:]).report(y[1000:])["accuracy"] > 0.95
    assert not [w for w in recwarn if "no better" in str(w.message)]


@pytest.mark.parametrize("likelihood", ["poisson", lambda f: torch.distributions.Poisson(f.exp())])
def test_counts_in_rows_of_several_lengths_share_one_constant(likelihood):
    ys = [torch.tensor([[1.0, 9.0]] * 3), torch.tensor([[2.0, 4.0, 9.0]] * 2)]
    found = constant_score(likelihood_of(likelihood), [0 * y for y in ys], ys)
    exact = torch.cat([torch.distributions.Poisson(5.0).log_prob(y).sum(1) for y in ys])
    torch.testing.assert_close(found, exact, atol=0.01, rtol=0)
