"""On many batches, their noise replaces most of the injected noise."""

import math

import pytest
import torch
from helpers import at_step, interrupted
from torch import nn

from ngld_nb import fit
from ngld_nb.methods import many_batches, underdamped
from ngld_nb.methods.dynamics import Kernel, force_at, injected, scaled
from ngld_nb.methods.langevin import Langevin
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.starts import Maker

RANDOM = torch.Generator().manual_seed(3)
X, HELD_OUT = torch.randn(8500, 6, generator=RANDOM).split(8000)
LOGITS = 3 * (X[:, 0] * X[:, 1]).tanh() + 3 * X[:, 2].sin()
Y = torch.bernoulli(LOGITS.sigmoid(), generator=RANDOM)


def mlp(width=32, outputs=1):
    hidden = nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def run(make=mlp, y=Y, **options):
    usual = {"likelihood": "bernoulli", "chains": 1, "batch_size": 128, "progress": False}
    return fit(make, (X, y), **usual | options)


def usual_rule(monkeypatch):
    monkeypatch.setattr(many_batches, "FEW_BATCHES", math.inf)


def test_it_predicts_as_a_chain_on_all_the_rows():
    """One short chain's mean strays by a fifth to a half of the variance, so two are pooled."""
    post = run(prior=0.5, chains=2)
    assert post.diagnose(HELD_OUT).temperature == pytest.approx(1, rel=0.12)
    ours = post.draws(HELD_OUT).flatten(0, 1)
    exact = run(prior=0.5, batch_size=8000).draws(HELD_OUT)[0]
    variance = exact.var(0).mean()
    assert 2 / 3 < ours.var(0).mean() / variance < 3 / 2
    assert (ours.mean(0) - exact.mean(0)).square().mean() < variance / 2


def test_it_would_be_too_hot_with_all_of_its_own_noise(monkeypatch):
    monkeypatch.setattr(underdamped, "injected", lambda kernel, temperature: 1.0)
    assert "Too hot" in run(prior=0.5).diagnose(HELD_OUT).verdict


def test_in_few_epochs_it_learns_more_than_the_usual_rule(monkeypatch):
    meanings = torch.randn(2000, 3)
    words = (2000 * torch.rand(13_000, 20) ** 3).long()
    labels = torch.distributions.Categorical(logits=meanings[words].sum(1) / 2).sample()

    def make():
        return nn.Sequential(nn.EmbeddingBag(2000, 8), nn.Linear(8, 3))

    def nll():
        options = {"chains": 1, "steps": 2000, "batch_size": 128, "progress": False}
        post = fit(make, (words[:10_000], labels[:10_000]), **options)
        return post.predict(words[10_000:]).report(labels[10_000:])["nll"]

    ours = nll()
    usual_rule(monkeypatch)
    assert ours < nll() - 0.03


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell, self.head = nn.RNNCell(6, width), nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.cell(x, self.cell(x)))


OTHERS = {
    "few batches": {"batch_size": 400},
    "small batches": {"batch_size": 32},
    "regression": {"y": LOGITS, "likelihood": "gaussian"},
    "a rare class": {"y": (X[:, 0] > 2.7).float()},
    "a class that is never seen": {
        "make": lambda: mlp(outputs=3),
        "y": 2 * Y.long(),
        "likelihood": "categorical",
    },
    "multi-label": {"make": lambda: mlp(outputs=2), "y": torch.stack([Y, 1 - Y], 1)},
    "few weights": {"make": lambda: mlp(16)},
    "one layer": {"make": lambda: nn.Sequential(nn.Linear(6, 200), nn.AdaptiveAvgPool1d(1))},
    "a wide layer": {"make": lambda: nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 1))},
    "a wide matrix without factors": {"make": lambda: Recurrent(65)},
    "cold": {"temperature": 0.5},
    "hot": {"temperature": 2},
    "map": {"method": "map"},
}
SUITED = {
    "plain": {},
    "ignored labels": {"y": Y.where(X[:, 5] < 0, -100)},
    "a narrow matrix without factors": {"make": lambda: Recurrent(64)},
}


@pytest.mark.parametrize("name", OTHERS | SUITED)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_the_runs_that_it_suits_differ_from_the_usual_rule(name, monkeypatch):
    options = (OTHERS | SUITED)[name]
    found = run(steps=100, **options).draws(HELD_OUT)
    usual_rule(monkeypatch)
    assert torch.equal(found, run(steps=100, **options).draws(HELD_OUT)) == (name in OTHERS)


def test_a_longer_run_takes_a_smaller_share_and_still_mixes_more():
    short, long = (many_batches.noise_share(epochs) for epochs in (20, 2000))
    assert long == pytest.approx(short / 10) and many_batches.noise_share(1) == short


def test_a_shorter_step_brings_less_heat_so_more_is_injected():
    kernel = Kernel(blocks=[], steps=torch.ones(1), friction=0.5, batch_noise=torch.tensor([2.4]))
    assert injected(kernel, 1.0).square() == pytest.approx(0.2)
    assert injected(scaled(kernel, 0.5), 1.0).square() == pytest.approx(0.8)
    assert injected(scaled(kernel, 2.0), 1.0) == 0


@pytest.mark.parametrize("error", [1 / 2, 1 / 5])
def test_the_noise_that_it_counts_on_is_measured_whatever_the_metric_says(error, monkeypatch):
    metric_of = many_batches.metric_of

    def mistaken(*arguments):
        blocks, S = metric_of(*arguments)
        return blocks, error * S

    monkeypatch.setattr(many_batches, "metric_of", mistaken)
    maker = Maker(mlp, None, seed=0)
    problem = assemble(maker, (X, Y), likelihood_of("bernoulli"), chains=1, batch_size=128)
    method, target = Langevin(problem.target, steps=1000, seed=0), problem.target
    state = method.init(problem.weights)
    while state["step"] < method.warm_up:
        state = method.advance(state)
    kernel, weights = state["own"]["kernel"], state["weights"]
    forces = torch.cat([force_at(target, kernel, weights, b) for b in target.data.everything()])
    counted_on = (kernel["steps"].square() * kernel["batch_noise"]).sum()
    assert counted_on / forces.var(0).sum() == pytest.approx(1, abs=0.25)


def test_a_stride_that_overheats_is_made_again_and_counted():
    maker = Maker(mlp, None, seed=0)
    problem = assemble(maker, (X, Y), likelihood_of("bernoulli"), chains=1, batch_size=128)
    method = Langevin(problem.target, steps=1600, seed=0)
    state = method.init(problem.weights)
    while state["step"] < method.warm_up:
        state = method.advance(state)
    assert method.advance(state)["troubles"] == 0
    state["own"]["momentum"] *= 1.8
    after = method.advance(state)
    assert after["troubles"] == 1 and after["own"]["momentum"].square().mean() < 1.3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_layer_that_the_output_ignores_keeps_to_its_prior():
    class Idle(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.idle = mlp(), nn.Linear(6, 200)

        def forward(self, x):
            return self.used(x) + 0 * self.idle(x).sum(1, keepdim=True)

    post = run(Idle, prior=0.5, steps=3000)
    assert post.model.idle.weight.std().item() == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("began_with_it", [True, False])
@pytest.mark.parametrize("step", [30, 150])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stopped_run_goes_on_under_the_rule_that_it_began_with(
    began_with_it, step, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        if not began_with_it:
            usual_rule(patch)
        whole = run(steps=200).draws(HELD_OUT)
        with interrupted(at_step(step)):
            run(steps=200, folder=tmp_path)
    assert torch.equal(run(steps=200, folder=tmp_path).draws(HELD_OUT), whole)
    assert torch.equal(run(steps=200).draws(HELD_OUT), whole) == began_with_it
