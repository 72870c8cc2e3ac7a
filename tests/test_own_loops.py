"""A posterior in a loop that learns its noise, runs under autocast, or labels tokens."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

from ngld_nb import Posterior, fit
from ngld_nb.optim import SGLD
from ngld_nb.posterior import identity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


def in_bfloat16():
    return torch.autocast("cpu", torch.bfloat16)


def test_each_sample_has_the_noise_of_its_own_step():
    model = nn.Linear(4, 1)
    model.log_noise = nn.Parameter(torch.zeros(1))
    post, sampler, noises = Posterior(model, "gaussian"), SGLD(model, 0.1, num_data=40), []
    post.attach(sampler, every=1, noise_std=lambda: model.log_noise.exp())
    for _ in range(5):
        sampler.zero_grad()
        law = torch.distributions.Normal(model(X), model.log_noise.exp())
        (-law.log_prob(X[:, :1]).mean()).backward()
        sampler.step()
        noises.append(model.log_noise.exp().item())
    assert len(set(noises)) == 5
    assert post.predict(X).noise_std.flatten().tolist() == pytest.approx(noises)


def test_a_noise_in_the_wrong_place_is_named():
    model = nn.Linear(4, 1)
    sampler = SGLD(model, 0.1, num_data=40)
    with pytest.warns(UserWarning, match="read only once.*attach"):
        Posterior(model, "gaussian", noise_std=nn.Parameter(torch.ones(1)))
    with pytest.raises(TypeError, match="Only attach takes a function"):
        Posterior(model, "gaussian", noise_std=lambda: 1.0)
    with pytest.raises(TypeError, match="Give a fixed one to Posterior"):
        Posterior(model, "gaussian").attach(sampler, every=1, noise_std=1.0)
    with pytest.raises(ValueError, match="above 0"):
        Posterior(model, "gaussian").attach(sampler, every=1, noise_std=lambda: -1.0)


def touchy():
    """In bfloat16 its outputs are off by a few percent."""
    first = nn.Linear(4, 16)
    first.bias.data += 8
    return nn.Sequential(first, nn.LayerNorm(16), nn.Linear(16, 2))


def collected():
    post = Posterior(touchy())
    post.collect()
    return post


def test_a_first_prediction_under_autocast_leaves_the_model_as_it_was():
    post = collected()
    with in_bfloat16():
        before = post.model(X)
        found = post.predict(X).probs
        assert post.model(X).equal(before)
    torch.testing.assert_close(found, post.predict(X).probs, atol=0.05, rtol=0)


@pytest.mark.parametrize("saving", [True, False])
@pytest.mark.parametrize("loading", [True, False])
def test_a_file_does_not_depend_on_autocast(saving, loading, tmp_path):
    post = collected()
    with torch.autocast("cpu", torch.bfloat16, enabled=saving):
        post.save(tmp_path / "post.pt")
    with torch.autocast("cpu", torch.bfloat16, enabled=loading):
        loaded = Posterior.load(tmp_path / "post.pt", touchy())
    assert loaded.predict(X).probs.equal(post.predict(X).probs)


def test_a_behaviour_that_was_recorded_under_autocast_is_still_known_there():
    network = collected()._network()
    with in_bfloat16():
        outputs = identity.response(network, {}, "float 8 4", autocast=True)
        identity.check_behaviour(network, {}, {"form": "float 8 4", "outputs": outputs})
    with pytest.raises(ValueError, match="another model"):
        identity.check_behaviour(network, {}, {"form": "float 8 4", "outputs": outputs})


def test_the_axis_of_the_classes_can_be_named_after_the_samples_were_collected(tmp_path):
    model, tokens = nn.Embedding(9, 5), torch.randint(9, (6, 7))
    post = Posterior(model)
    post.collect()
    post.save(tmp_path / "post.pt")
    with pytest.raises(ValueError, match="which axis.*Posterior.load takes that"):
        post.predict(tokens)
    named = Posterior.load(tmp_path / "post.pt", model, likelihood=lambda f: Categorical(logits=f))
    torch.testing.assert_close(named.predict(tokens).probs, model(tokens).softmax(-1))


def test_the_likelihood_of_a_fit_cannot_be_replaced(tmp_path):
    fit(mlp, (X, X[:, 0] > 0), steps=100, progress=False).save(tmp_path / "post.pt")
    with pytest.raises(ValueError, match="and no other"):
        Posterior.load(tmp_path / "post.pt", mlp(), likelihood=lambda f: Categorical(logits=f))
