"""Collecting, predicting, saving and diagnosing."""

import copy
import gc
import math
import os
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from helpers import with_batch_norm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior
from ngld_nb.optim import SGLD, Cyclical
from ngld_nb.posterior.predictions import GaussianPrediction

X = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
on_disk = pytest.mark.parametrize("folder", [None, "my samples"])


def network(width=5, activation=nn.ReLU):
    hidden = nn.Linear(4, width), nn.BatchNorm1d(width), activation(), nn.Dropout()
    return nn.Sequential(*hidden, nn.Linear(width, 3))


def collected(folder=None):
    """A posterior whose samples differ in weights and in buffers, and a copy of each of them."""
    model, members = network(), []
    post, sampler = Posterior(model, folder=folder), SGLD(model, 0.1, num_data=30)
    for shift in range(4):
        sampler.zero_grad()
        nn.functional.cross_entropy(model(X + 5 * shift), Y).backward()
        sampler.step()
        post.collect()
        members.append(copy.deepcopy(model).eval())
    return post, members


@on_disk
def test_the_prediction_averages_each_samples_own_probabilities(folder, tmp_path):
    post, members = collected(folder and tmp_path / folder)
    probs = torch.stack([member(X).detach().softmax(1) for member in members])
    entropy = torch.distributions.Categorical(probs.mean(0)).entropy()
    information = entropy - torch.distributions.Categorical(probs).entropy().mean(0)
    post.save(tmp_path / "post.pt")
    versions = [post, Posterior.load(str(tmp_path / "post.pt"), network())]
    versions.append(Posterior.load(tmp_path / "post.pt", network(), folder=tmp_path / "unpacked"))
    versions.append(Posterior.load(tmp_path / "unpacked", network()))
    for version in versions:
        found = version.predict(X, batch_size=7)
        torch.testing.assert_close(
            [found.probs, found.entropy, found.mutual_information],
            [probs.mean(0), entropy, information],
        )


def test_any_container():
    post, _ = collected()
    clean = post.predict(X).probs
    loaders = [DataLoader(data, batch_size=8) for data in (X, TensorDataset(X, Y))]
    for x in [
        X.double().numpy(),
        X.tolist(),
        pd.DataFrame(X),
        1 * X.clone().requires_grad_(),
        TensorDataset(X, Y),
        *loaders,
    ]:
        torch.testing.assert_close(post.predict(x).probs, clean)
    torch.testing.assert_close(post.predict(X.numpy()[::-1]).probs, clean.flip(0))


@pytest.mark.parametrize("call", ["predict", "diagnose"])
@pytest.mark.parametrize("fails_at", [3, None])
def test_the_live_model_is_left_as_it_was(call, fails_at):
    post, _ = collected()
    model, passes = post.model, []
    model[0].reset_parameters()
    model[3].eval()
    before, tensors = copy.deepcopy(model.state_dict()), [*model.parameters(), *model.buffers()]

    def count(*_):
        passes.append(1)
        if len(passes) == fails_at:
            raise KeyboardInterrupt

    model[2].register_forward_hook(count)
    if fails_at:
        with pytest.raises(KeyboardInterrupt):
            getattr(post, call)(X)
    else:
        getattr(post, call)(X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert [layer.training for layer in model] == [True, True, True, False, True]


def test_tied_weights_recurrent_layers_and_tokens():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(6, 3), nn.LSTM(3, 3, batch_first=True)
            self.head = nn.Linear(3, 6)
            self.head.weight = self.embed.weight

        def forward(self, tokens):
            return self.head(self.lstm(self.embed(tokens))[0][:, -1])

    members, tokens = [Tied(), Tied()], torch.randint(6, (5, 4))
    post = Posterior(members[0])
    for post.model in members:
        post.collect()
    found = post.predict(tokens.numpy().astype("u1")).probs
    torch.testing.assert_close(found, sum(m(tokens).softmax(1) for m in members) / 2)


def test_a_layer_with_two_names_keeps_its_own_weights():
    layer = nn.Linear(4, 4)
    model, weight = nn.Sequential(layer, nn.Tanh(), layer), layer.weight
    post, expected = Posterior(model), model(X).softmax(1)
    post.collect()
    layer.reset_parameters()
    torch.testing.assert_close(post.predict(X).probs, expected)
    assert layer.weight is weight


def test_a_model_that_squeezes_a_last_batch_of_one():
    model = nn.Linear(4, 1)
    model.register_forward_hook(lambda _, x, f: f.squeeze())
    post = Posterior(model, "gaussian", noise_std=1)
    post.collect()
    torch.testing.assert_close(post.predict(X, batch_size=29).mean, model(X))


def test_exploring_steps_are_not_collected():
    model = nn.Linear(4, 3)
    sampler, post = SGLD(model, 0.01, num_data=30), Posterior(model)
    schedule = Cyclical(sampler, 8, explore=0.75)
    post.attach(sampler, every=1)
    for _ in range(16):
        sampler.step()
        schedule.step()
    assert len(post) == 4


def test_a_stride_is_part_of_the_architecture_and_dropout_is_not(tmp_path):
    post = Posterior(nn.Sequential(nn.Conv1d(1, 1, 3), nn.Dropout()))
    post.collect()
    post.save(tmp_path / "post.pt")
    assert len(Posterior.load(tmp_path / "post.pt", nn.Sequential(nn.Conv1d(1, 1, 3)))) == 1
    with pytest.raises(ValueError, match=r"stride=\(2,\)"):
        Posterior.load(tmp_path / "post.pt", nn.Sequential(nn.Conv1d(1, 1, 3, stride=2)))


def test_a_frozen_backbone_is_stored_once(tmp_path):
    post = Posterior(nn.Sequential(nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 2)))
    for _ in range(10):
        post.collect()
    post.save(tmp_path / "post.pt")
    assert (tmp_path / "post.pt").stat().st_size < 1.2 * 4 * 300 * 300


@on_disk
def test_only_samples_in_a_folder_leave_memory_flat(folder, tmp_path):
    post = Posterior(nn.Linear(4, 777), folder=folder and tmp_path / folder)
    for _ in range(20):
        post.collect()
    post.predict(X)
    gc.collect()
    held = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (777, 4)]
    assert len(held) == (0 if folder else 20)


def test_a_folder_is_never_mixed_or_overwritten(tmp_path):
    post, _ = collected(tmp_path)
    with pytest.raises(ValueError, match="holds samples already"):
        Posterior(network(), folder=tmp_path)
    again = Posterior.load(tmp_path, network())
    again.collect()
    with pytest.raises(ValueError, match="Another posterior"):
        post.collect()
    assert len(Posterior.load(tmp_path, network())) == 5


@pytest.mark.parametrize(
    "other",
    [network(width=6), network(activation=nn.Tanh), network().append(nn.Tanh()), nn.Linear(4, 3)],
)
def test_another_architecture_is_refused(other, tmp_path):
    post, _ = collected()
    post.save(tmp_path / "post.pt")
    with pytest.raises(ValueError, match="another architecture"):
        Posterior.load(tmp_path / "post.pt", other)
    post.model = other
    for call in (post.collect, lambda: post.predict(X)):
        with pytest.raises(ValueError, match="another architecture"):
            call()


def test_bad_files_are_refused_and_run_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "post.pt"
    collected()[0].save(path)
    whole, content = path.read_bytes(), torch.load(path, weights_only=True)
    for write, message in [
        (lambda: path.write_bytes(whole[: len(whole) // 2]), "damaged"),
        (lambda: path.write_bytes(b""), "damaged"),
        (lambda: path.write_bytes(pickle.dumps(Payload())), "damaged"),
        (lambda: torch.save(content | {"samples": Payload()}, path), "damaged"),
        (lambda: torch.save({"format_version": 1}, path), "not a posterior"),
        (lambda: torch.save(content | {"format_version": 99}, path), "Upgrade"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            Posterior.load(path, network())
    assert not (tmp_path / "ran").exists()


def test_format_1_still_opens():
    """Two samples of y = wx + b, (1, 0) and (3, 2), on standardised x and y."""
    post = Posterior.load(ROOT / "tests/formats/v1-posterior.pt", nn.Linear(1, 1))
    found = post.predict(pd.DataFrame({"dose": [14.0]}))  # the mean was 10, and the scale 2
    assert found.samples.tolist() == [[100 + 10 * 2], [100 + 10 * 8]]
    assert found.noise_std.tolist() == [[5.0], [2.5]]
    assert post.diagnose([14.0]).temperature == 1.5


def test_a_categorical_fit_of_format_1_predicts_what_it_did():
    post = Posterior.load(ROOT / "tests/formats/v1-categorical.pt", with_batch_norm())
    table = pd.DataFrame({"dose": [8.0, 14.0], "age": [7.0, 12.0]})  # fitted with age first
    expected = [[0.846348, 0.153318, 0.000334], [0.000178, 0.145530, 0.854292]]
    torch.testing.assert_close(post.predict(table).probs, torch.tensor(expected))
    assert post.diagnose(table).temperature == pytest.approx(0.8462145)


def test_a_folder_of_format_1_predicts_what_it_did():
    post = Posterior.load(ROOT / "tests/formats/v1-folder", with_batch_norm())
    expected = [[0.289451, 0.273943, 0.436606], [0.319080, 0.221750, 0.459170]]
    torch.testing.assert_close(post.predict([[7, 8], [12, 14]]).probs, torch.tensor(expected))


@pytest.mark.parametrize("resumed", [False, True])
def test_attach_keeps_its_rhythm_after_the_burn_in(resumed):
    model = nn.Linear(4, 3)
    sampler, post, sizes = SGLD(model, 0.01, num_data=30, burn_in=3), Posterior(model), []
    handle = post.attach(sampler, every=3)
    for step in range(1, 13):
        if resumed and step == 5:
            state, sampler = sampler.state_dict(), SGLD(model, 0.01, num_data=30, burn_in=3)
            sampler.load_state_dict(state)
            handle = post.attach(sampler, every=3)
        if step == 11:
            handle.remove()
        model(X).mean().backward()
        sampler.step()
        sizes.append(len(post))
    assert sizes == [0] * 5 + [1] * 3 + [2] * 4


def test_attach_takes_any_optimiser():
    model = nn.Linear(4, 3)
    adam, post = torch.optim.Adam(model.parameters()), Posterior(model)
    post.attach(adam, every=2, start=2)
    for _ in range(6):
        adam.step()
    assert len(post) == 2 and post.diagnose(X).temperature is None


def broken(name):
    model = network()
    model.state_dict()[name][0] = math.nan
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Posterior(network(), "normal"), "categorical, gaussian"),
        (lambda: Posterior(network(), noise_std=1), 'likelihood="gaussian"'),
        (lambda: Posterior(network(), "gaussian", noise_std=0), "above 0"),
        (lambda: Posterior(network(), "gaussian").collect(), "needs noise_std"),
        (lambda: Posterior(network()).predict(X), "no samples"),
        (lambda: Posterior(network()).save("never.pt"), "no samples"),
        (lambda: Posterior(broken("0.bias")).collect(), "bias is NaN"),
        (lambda: Posterior(broken("1.running_var")).collect(), "running_var is NaN"),
        (lambda: collected()[0].predict(DataLoader(X, 8, shuffle=True)), "shuffle=False"),
        (lambda: collected()[0].predict(DataLoader(X, 8, drop_last=True)), "drop_last=False"),
        (lambda: Posterior(network()).attach(SGLD(network(), 1, num_data=1), every=1), "another"),
        (lambda: collected()[0].predict(X * math.nan), "missing or infinite"),
        (lambda: collected()[0].predict(X[:0]), "no rows"),
        (lambda: collected()[0].predict(X).report(Y[:5]), "30 rows but labels has 5"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_report_gives_the_ece_of_a_calibrated_model():
    post, x = Posterior(nn.Linear(4, 3)), 4 * torch.randn(60, 4)
    post.collect()
    prediction = post.predict(x)
    draws = torch.multinomial(prediction.probs, 200, replacement=True)
    eces = [prediction.report(y)["ece"] for y in draws.T[:60]]
    floor = prediction.report(draws[:, 0])["ece_if_calibrated"]
    assert abs(floor - np.mean(eces)) < 4 * np.std(eces) / 60**0.5 and floor > 0.05


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 3), st.floats(0.01, 0.999))
def test_intervals_and_densities_are_the_mixtures(seed, samples, outputs, level):
    rng = np.random.default_rng(seed)
    means, stds = (
        5 * rng.normal(size=(samples, 4, outputs)),
        rng.lognormal(size=(samples, 1, outputs)),
    )
    prediction, y = GaussianPrediction(torch.tensor(means), torch.tensor(stds)), means[0] + 1
    low, high = (norm.cdf(end, means, stds).mean(0) for end in prediction.interval(level))
    np.testing.assert_allclose([low, 1 - high], (1 - level) / 2, atol=1e-6)
    density = norm.pdf(y, means, stds).prod(2).mean(0)
    np.testing.assert_allclose(prediction.log_prob(y).exp(), density)


def drawn(offsets, draws=200, spread=1.0):
    """Chains of independent draws of a model's bias, each around its own offset."""
    model = nn.Linear(4, 1)
    post = Posterior(model, "gaussian", noise_std=5)
    for chain, offset in enumerate(offsets):
        for _ in range(draws + chain):
            model.bias.data = offset + spread * torch.randn(1)
            post.collect(chain)
    return post


def test_intervals_that_look_fine_do_not_fool_the_diagnosis():
    mixed, apart = drawn([0, 0]), drawn([-0.8, 0.8], spread=0.6)
    ends = [torch.stack(post.predict(X[:2] * 0).interval()) for post in (mixed, apart)]
    assert abs((ends[0][1] - ends[0][0]) / (ends[1][1] - ends[1][0]) - 1).max() < 0.02
    assert mixed.diagnose(X).ok
    assert not apart.diagnose(X).ok and "Not converged: the chains" in apart.diagnose(X).verdict


@pytest.mark.parametrize(
    ("chains", "ok", "words"),
    [
        ({"offsets": [0, 0], "draws": 3}, False, "too few samples"),
        ({"offsets": [0, 0], "draws": 20}, False, "times as long"),
        ({"offsets": [0, 0], "spread": 0}, False, "predicts the same"),
        ({"offsets": [0, 1], "spread": 0}, False, "Not converged"),
        ({"offsets": [0], "draws": 401}, True, "One chain cannot"),
    ],
)
def test_verdicts(chains, ok, words):
    diagnosis = drawn(**chains).diagnose(X)
    assert diagnosis.ok is ok and words in diagnosis.verdict and words in str(diagnosis)
    assert "asks for more" not in str(replace(diagnosis, usable=False))
    assert ("asks for more" in str(replace(diagnosis, usable=True))) is not ok


def test_the_diagnosis_ignores_weights_that_predict_alike():
    model = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Tanh(), nn.Linear(1, 2, bias=False))
    post = Posterior(model)
    for chain, sign in enumerate([1, -1]):
        for _ in range(200):
            model[0].weight.data = sign * (1 + 0.1 * torch.randn(1, 4))
            model[2].weight.data = sign * (torch.tensor([[500.0], [0.0]]) + torch.randn(2, 1))
            post.collect(chain)
    assert post.diagnose(X).ok  # although most probabilities round to 1


@pytest.mark.parametrize(
    ("lr", "temperature", "measured", "ok", "words"),
    [
        (0.2, 1, 1 / 0.9, True, "No sign of trouble"),
        (0.2, 0.1, 0.1 / 0.9, True, "tempered posterior"),
        (1.0, 1, 2, False, "Too hot"),
        (0.2, 0, 0, False, "no noise was injected"),
    ],
)
def test_the_measured_temperature(lr, temperature, measured, ok, words):
    """With no data, the posterior is the prior N(0, 1), and SGLD's variance is T / (1 - h/2)."""
    model = nn.Linear(50, 1)
    post = Posterior(model, "gaussian", noise_std=1)
    for chain in range(2):
        sampler = SGLD(model, lr, num_data=1, temperature=temperature)
        post.attach(sampler, every=5, start=50, chain=chain)
        (0 * model(torch.ones(1, 50))).sum().backward()
        for _ in range(1050):
            sampler.step()
    diagnosis = post.diagnose(torch.ones(1, 50))
    assert diagnosis.temperature == pytest.approx(measured, rel=0.05, abs=1e-6)
    assert diagnosis.ok is ok and words in diagnosis.verdict
