"""The ensemble, Laplace, SWAG and dropout, through `fit`, on the models that people bring."""

import copy
import json

import pytest
import torch
from conftest import ROOT
from helpers import Custom, X, Y, accuracy, mlp, quick
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Batch, Posterior, fit
from ngld_nb.methods.descent import Descent
from ngld_nb.methods.laplace import curvature, likeliest_variance
from ngld_nb.methods.metric import sizes, to_basis
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.starts import Maker

KINDS = {"ensemble": "ensemble", "laplace": "gaussian", "swag": "gaussian", "dropout": "ensemble"}
each_method = pytest.mark.parametrize("method", KINDS)
NOISY = X[:, 0] + 0.3 * torch.randn(200, generator=torch.Generator().manual_seed(1))


def normed():
    layers = nn.Conv1d(1, 4, 2), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers, nn.Linear(12, 2))


def recurrent():
    def forward(m, x):
        return m.head(m.norm(m.gru(x[..., None])[0].flatten(1)))

    layers = {"gru": nn.GRU(1, 4, batch_first=True), "norm": nn.LayerNorm(16)}
    return Custom(forward, head=nn.Linear(16, 2), **layers)


@each_method
@pytest.mark.parametrize("make", [mlp, normed, recurrent])
def test_it_learns_disagrees_and_survives_a_file(make, method, tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 50, shuffle=True)
    post = quick(make, loader, method=method, steps=200, samples=30)
    prediction = post.predict(X)
    assert accuracy(post) > 0.9 and prediction.mutual_information.mean() > 1e-6
    assert (post.kind, post.temperature) == (KINDS[method], None)
    assert post.draws(X).shape == (2, 1 if method == "ensemble" else 30, 200, 2)
    assert "Not a sample of the posterior" in post.diagnose(X).verdict
    post.save(tmp_path / "post.pt")
    assert Posterior.load(tmp_path / "post.pt", make()).predict(X).probs.equal(prediction.probs)


@each_method
def test_a_network_that_could_memorise_finds_the_noise(method):
    def wide():
        return nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 1))

    y = 1000 + 50 * NOISY
    options = {"likelihood": "gaussian", "method": method, "steps": 2000, "chains": None}
    post = quick(wide, (X[:40], y[:40]), validation=(X[40:100], y[40:100]), **options)
    prediction = post.predict(X[100:])
    assert 12 < prediction.noise_std.mean() < 25  # the truth is 15
    assert prediction.report(y[100:])["coverage"] > 0.95 - 4 * (0.95 * 0.05 / 100) ** 0.5


@each_method
@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        ("bernoulli", 2, X[:, :2] > 0),
        ("poisson", 1, torch.poisson(X[:, 0].exp(), torch.Generator().manual_seed(0))),
        ("negative_binomial", 1, (X[:, 0] + NOISY.reshape(-1) / 2).exp().round()),
        ("student", 1, NOISY),
        ("heteroscedastic", 2, NOISY),
    ],
)
def test_every_likelihood_beats_a_constant(likelihood, outputs, y, method):
    options = {"likelihood": likelihood, "method": method, "samples": 40}
    post = quick(lambda: mlp(4, outputs), (X[:150], y[:150]), **options)
    assert post.diagnose(X[150:], y=y[150:]).gain > 0.25


@pytest.mark.filterwarnings("ignore:The DataLoader's sampler repeats")
def test_rows_are_held_out_only_where_that_is_safe(monkeypatch):
    seen, init = [], Descent.init

    def spy(method, weights):
        held = method.target.validation
        seen.append((method.target.data.rows, held and held.rows))
        return init(method, weights)

    monkeypatch.setattr(Descent, "init", spy)
    own_collate = DataLoader(range(200), 50, True, collate_fn=lambda rows: (X[rows], Y[rows]))
    repeating = [*range(150), *range(50)]
    for data, options in [
        ((X, Y), {}),
        (DataLoader(TensorDataset(X, Y), 30, shuffle=True), {}),
        ((X, Y), {"validation": (X[:7], Y[:7])}),
        ((X, Y), {"prior": 1}),
        (Batch(X, Y), {}),
        (own_collate, {}),
        (DataLoader(range(200), 50, sampler=repeating, collate_fn=own_collate.collate_fn), {}),
    ]:
        quick(mlp, data, method="swag", steps=100, **options)
    split, whole = (170, 30), (200, None)
    assert seen == [split, split, (200, 7), whole, whole, (150, 50), whole]


def test_the_members_of_one_module_differ_and_fit_says_that_they_share_a_start():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="start from one model"):
        first, second = quick(model, (X, Y), method="ensemble").draws(X)
    assert not first.equal(second)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_training_cannot_improve_stays_as_it_is():
    line = nn.Linear(4, 2, bias=False)
    line.weight.data = 100 * torch.tensor([[-1.0, -1, 0, 0], [1, 1, 0, 0]])
    misleading = X, (X[:, 0] > 0).long()
    post = quick(line, misleading, method="laplace", validation=(X[:50], Y[:50]), chains=1)
    assert post.model.weight.equal(line.weight)


def test_laplace_without_steps_keeps_the_weights_and_uses_every_row():
    line, x = nn.Linear(1, 1), X[:, :1]
    line.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([1000.0])})
    options = {"likelihood": "gaussian", "method": "laplace", "chains": 1, "samples": 1000}
    post = quick(line, (x, 1000 + NOISY), steps=0, **options)
    torch.testing.assert_close(post.model.state_dict(), line.state_dict(), rtol=0, atol=0)
    prediction = post.predict(x.mean(0))
    error_of_the_mean = float((NOISY - X[:, 0]).square().mean().sqrt()) / 200**0.5
    assert prediction.samples.std() == pytest.approx(error_of_the_mean, rel=4 / 2000**0.5)


def test_the_tangent_survives_autocast_and_inference_mode():
    def in_bfloat16(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    post = quick(mlp, (X, Y), method="laplace")
    plain = post.draws(X)
    with torch.inference_mode():
        torch.testing.assert_close(post.draws(X.clone()), plain)
    post._forward = in_bfloat16
    assert (post.draws(X) - plain).std() < 0.03 * plain.std(1).mean()


def test_dropout_spares_the_layer_that_runs_first():
    def make():
        layers = {"head": nn.Linear(16, 2), "body": nn.Linear(4, 16)}
        return Custom(lambda m, x: m.head(m.body(x).tanh()), **layers)

    samples = [s["tensors"] for s in quick(make, (X, Y), method="dropout")._samples]
    assert all(tensors["body.weight"].all() for tensors in samples)
    assert not all(tensors["head.weight"].all() for tensors in samples)


def test_a_model_with_an_extra_output_in_training_mode():
    def make():
        return Custom(lambda m, x: (m.net(x), x) if m.training else m.net(x), net=mlp())

    assert accuracy(quick(make, (X, Y), method="ensemble")) > 0.9


def test_the_models_own_dropout_trains_the_ensemble():
    modes = set()

    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), mlp())
        model[1].register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
        return model

    post = quick(make, (X, Y), method="ensemble", steps=100)
    assert modes == {True, False} and post.draws(X).equal(post.draws(X))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "swag", "temperature": 0.1}, "has no temperature"),
        ({"method": "laplace", "temperature": "auto", "validation": (X, Y)}, "has no temperature"),
        ({"dropout": 0.2}, 'rate of method="dropout"'),
        ({"method": "dropout", "dropout": 1}, "dropout must be .* below 1"),
        ({"method": "dropout", "params": "2.bias"}, "needs a weight matrix"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        quick(mlp, (X, Y), **options)


REFERENCE = json.loads((ROOT / "tests/reference/laplace_torch.json").read_text())
LAWS = {"classifier": "categorical", "regression": lambda f: torch.distributions.Normal(f, 1.0)}


def at_the_mode(name):
    case = REFERENCE[name]
    weights = {key: torch.tensor(w) for key, w in case["weights"].items()}
    last = nn.Linear(4, len(weights["2.weight"]), bias=False)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), last)
    model.load_state_dict(weights)
    return case, model, (torch.tensor(case["x"]), torch.tensor(case["y"]))


@pytest.mark.parametrize("name", LAWS)
def test_laplace_predicts_as_laplace_torch_does(name):
    """2,000 draws fix a standard deviation to 1.6%, and the drawn targets add about 1%."""
    case, model, data = at_the_mode(name)
    options = {"prior": 1, "steps": 400, "samples": 2000, "progress": False}
    post = fit(model, data, likelihood=LAWS[name], method="laplace", **options)
    (draws,), std = post.draws(case["at"]), torch.tensor(case["std"])
    torch.testing.assert_close(draws.std(0), std, rtol=0.075, atol=0)
    assert ((draws.mean(0) - torch.tensor(case["mean"])).abs() < 4 * std / 2000**0.5).all()


@pytest.mark.parametrize("name", LAWS)
def test_the_likeliest_prior_is_laplace_torchs(name):
    case, model, data = at_the_mode(name)
    maker = Maker(model, None, seed=0)
    problem = assemble(maker, data, likelihood_of(LAWS[name]), chains=1, batch_size=40)
    blocks, S = curvature(problem.target, problem.weights)
    counts = sizes(blocks, problem.weights)
    layers = zip(
        to_basis(blocks, problem.weights).split(counts, 1), S.split(counts, 1), strict=True
    )
    for (w, part), std in zip(layers, case["likeliest_prior_std"], strict=True):
        assert likeliest_variance(w, part, torch.tensor(std**2)) == pytest.approx(std**2, rel=0.02)


def test_a_stored_laplace_posterior_is_still_linearised():
    post = Posterior.load(ROOT / "tests/formats/v2-laplace.pt", mlp())
    expected = torch.tensor([[0.089, 11.449], [-10.505, -1.098]])
    torch.testing.assert_close(post.draws(torch.ones(1, 4))[0, :, 0], expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("channels", [1, 2])
def test_dropout_takes_weight_norm_and_never_switches_a_layer_off(channels):
    def make():
        norm = nn.utils.parametrizations.weight_norm
        convolutions = norm(nn.Conv1d(channels, 2, 3, padding=1)), nn.Conv1d(2, 2, 1, groups=2)
        return nn.Sequential(*convolutions, norm(nn.Conv1d(2, 4, 1)), nn.Flatten(), head())

    def head():
        return nn.Linear(16 // channels, 2)

    x = X.reshape(len(X), channels, -1)
    post = quick(make, (x, Y), method="dropout", dropout=0.3, samples=30)
    assert post.predict(x).report(Y)["accuracy"] > 0.9
    samples = [sample["tensors"] for sample in post._samples]
    cut = {name for tensors in samples for name, w in tensors.items() if (w == 0).any()}
    assert cut == {"2.parametrizations.weight.original1", "4.weight"}
