"""The first layer's prior follows its inputs where the data want that, and only there."""

import pytest
import torch
from conftest import ROOT
from helpers import Custom, draw, stopped
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior, fit
from ngld_nb.files import write_checkpoint
from ngld_nb.methods import rewriting, shaped_prior
from ngld_nb.methods.underdamped import Underdamped
from ngld_nb.posterior.storage import read
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.stand_in import log_evidence, target_columns

pytestmark = pytest.mark.filterwarnings("ignore:This posterior predicts no better")


SPREAD = torch.where(torch.arange(100) < 4, 3.0, 0.5)
DIRECTIONS = torch.linalg.qr(draw(100, 100, seed=0)).Q
LATENT = draw(400, 100, seed=1)
ALL_X = (SPREAD * LATENT) @ DIRECTIONS
ALL_Y = LATENT[:, :4].argmax(1)
X, Y = ALL_X[:120], ALL_Y[:120]


def head():
    return nn.Linear(100, 4)


def mlp():
    return nn.Sequential(nn.Linear(100, 6), nn.Tanh(), nn.Linear(6, 4))


def quick(make=head, data=(X, Y), **options):
    usual = {"steps": 200, "chains": 2, "samples": 10, "standardise": False, "progress": False}
    return fit(make, data, **usual | options)


def matrices(post):
    return torch.stack([sample["tensors"]["weight"] for sample in post._samples]).double()


@pytest.mark.parametrize("rows", [8, 40])
def test_the_evidence_is_that_of_a_gaussian(rows):
    x = draw(rows, 12, seed=2).double() * torch.linspace(0.1, 2, 12)
    x = x - x.mean(0)
    columns = target_columns(likelihood_of("gaussian"), x[:, -2:] + draw(rows, 2, seed=3))
    eigenvalues, U = torch.linalg.eigh(x.T @ x)
    turned = x @ U

    def directly(s):
        found = []
        for factor in torch.logspace(-3, 4, 57).double() / turned.square().sum(0).mean():
            K = torch.eye(rows) + factor * (turned * s) @ turned.T
            noise = (columns * torch.linalg.solve(K, columns)).sum()
            found.append(-(rows - 1) * noise.log() - K.logdet())
        return float(max(found))

    for s in (torch.ones(12).double(), torch.linspace(0.2, 3, 12).double()):
        found = log_evidence(eigenvalues, turned.T @ columns, rows, s)
        assert found == pytest.approx(directly(s), abs=1e-6)


def test_the_samples_follow_the_exact_posterior_under_that_prior():
    x, y = X[:50].double(), LATENT[:50, :3] + 0.5 * draw(50, 3, seed=4)

    def make():
        return nn.Linear(100, 3, bias=False)

    torch.manual_seed(0)
    post = quick(make(), (X[:50], y), likelihood="gaussian", steps=3000, samples=150, chains=4)
    assert post.run["shaped"]
    eigenvalues, U = torch.linalg.eigh(x.T.cov())
    s = (1 + eigenvalues / eigenvalues.mean()).sqrt()
    s = s * eigenvalues.sum() / (s * eigenvalues).sum()
    prior_precision = (U / (post.run["prior_std"]["weight"] ** 2 * s)) @ U.T
    whitened = []
    for sample, matrix in zip(post._samples, matrices(post), strict=True):
        for w, column, noise in zip(matrix, y.T.double(), sample["noise_std"], strict=True):
            precision = prior_precision + x.T @ x / noise**2
            mean = torch.linalg.solve(precision, x.T @ column / noise**2)
            whitened.append((w - mean) @ torch.linalg.cholesky(precision))
    z = torch.stack(whitened)  # given the noise, each is exactly standard normal
    assert z.square().mean() == pytest.approx(1, abs=0.06)
    assert z.mean(0).abs().max() < 0.25


def frozen_front():
    front = nn.Linear(100, 100, bias=False).requires_grad_(False)
    front.weight.copy_(DIRECTIONS.T)
    return nn.Sequential(front, head())


def loader():
    return DataLoader(TensorDataset(X, Y), 40, shuffle=True)


SHAPED = {
    "an MLP": lambda: quick(mlp),
    "a ReLU in place": lambda: quick(
        lambda: nn.Sequential(nn.Linear(100, 9), nn.ReLU(True), nn.Linear(9, 4))
    ),
    "its own forward": lambda: around_head(lambda m, x: 2 * m.net(x)),
    "batches": lambda: quick(batch_size=30),
    "a loader": lambda: quick(data=loader()),
    "hmc": lambda: quick(method="hmc"),
    "float64": lambda: quick(lambda: head().double()),
    "a frozen front": lambda: quick(frozen_front),
    "a trained head": lambda: quick(quick(method="ensemble", chains=1).model),
    "auto": lambda: quick(temperature="auto", validation=(ALL_X[120:200], ALL_Y[120:200])),
}


@pytest.mark.parametrize("name", SHAPED)
def test_the_samples_are_weights_of_the_users_own_model(name):
    post = SHAPED[name]()
    assert post.run["shaped"]
    assert post.predict(ALL_X[200:]).report(ALL_Y[200:])["accuracy"] > 0.75


def test_rows_may_have_several_axes():
    post = quick(lambda: nn.Sequential(nn.Flatten(), head()), (X.reshape(-1, 10, 10), Y))
    assert post.run["shaped"]


def test_the_chains_start_at_the_function_of_a_trained_model(monkeypatch):
    starts, init = [], Underdamped.init

    def spy(method, weights):
        rows = method.target.data.batch(0).inputs
        starts.append(nn.functional.linear(rows, weights["weight"][0], weights["bias"][0]))
        return init(method, weights)

    monkeypatch.setattr(Underdamped, "init", spy)
    model = head()
    run = quick(model).run
    assert run["centred"] and run["shaped"]
    torch.testing.assert_close(starts[0], model(X).detach(), rtol=0, atol=1e-4)


def with_a_hook():
    layer = head()
    layer.register_forward_hook(lambda _, given, output: output + given[0][:, :4])
    return layer


def around_head(forward, x=X, **options):
    def make():
        """With a second layer, so that `forward` is not cached as a frozen front."""
        return Custom(lambda m, x: m.last(forward(m, x)), net=head(), last=nn.Linear(4, 4))

    return quick(make, (x, Y), **options)


def refuses_other_rows(model, x):
    assert (x[:, 0] == x[:, 0].round()).all()
    return model.net(x)


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh())


ONE_MISSING = X.index_put((torch.tensor(77), torch.tensor(5)), torch.tensor(-9.0))
MASK = torch.tensor([0, 0, 0, -1e9])
PLAIN = {
    "a skip": lambda: around_head(lambda m, x: m.net(x) + x[:, :4]),
    "a skip beside a masked class": lambda: quick(
        lambda: Custom(lambda m, x: m.net(x) + x[:, :4] + MASK, net=head())
    ),
    "a marker in one row": lambda: around_head(
        lambda m, x: m.net(x.where(x != -9, 0)), ONE_MISSING, batch_size=10
    ),
    "a model that checks its rows": lambda: around_head(refuses_other_rows, X.round()),
    "a matrix that is read twice": lambda: around_head(lambda m, x: m.net(x) + m.net.weight[:, 0]),
    "a layer that is called twice": lambda: around_head(lambda m, x: m.net(x) * m.net(x).tanh()),
    "a hook that reads the rows": lambda: quick(with_a_hook),
    "a layer that is not linear": lambda: quick(lambda: Squashed(100, 4)),
    "a stated prior": lambda: quick(prior=0.3),
    "a method that trains": lambda: quick(method="laplace"),
    "an optimiser": lambda: quick(method="map", validation=(X, Y)),
    "a norm in front": lambda: quick(lambda: nn.Sequential(nn.LayerNorm(100), head())),
    "few columns": lambda: quick(lambda: nn.Linear(99, 4), (X[:, :99], Y)),
    "even signal": lambda: quick(data=(X, LATENT[:120, 4:].reshape(-1, 4, 24).sum(2).argmax(1))),
    "one class": lambda: quick(data=(X, torch.zeros_like(Y))),
    "constant inputs": lambda: quick(data=(torch.ones_like(X), Y)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PLAIN)
def test_otherwise_the_prior_is_plain(name):
    assert not PLAIN[name]().run["shaped"]


def test_the_numbering_of_classes_and_the_units_of_targets_do_not_matter():
    classes, numbers = likelihood_of("categorical"), likelihood_of("gaussian")
    classes.axis = 1

    def projection(likelihood, y):
        columns = target_columns(likelihood, y)
        return columns @ columns.T

    torch.testing.assert_close(projection(classes, Y), projection(classes, (Y + 1) % 4))
    y = LATENT[:120, :2].double()
    other_units = y * torch.tensor([1e3, 1e-2]) + 7
    torch.testing.assert_close(projection(numbers, y), projection(numbers, other_units))


@pytest.mark.parametrize("began_shaped", [True, False])
def test_a_resumed_run_keeps_the_prior_that_it_began_with(began_shaped, tmp_path, monkeypatch):
    def run(folder):
        return quick(folder=folder)

    monkeypatch.setattr(shaped_prior, "CLEAR", -torch.inf if began_shaped else torch.inf)
    whole = run(None)
    stopped(run, tmp_path, 130)
    monkeypatch.setattr(shaped_prior, "CLEAR", torch.inf if began_shaped else -torch.inf)
    resumed = run(tmp_path)
    assert resumed.run["shaped"] is began_shaped
    assert matrices(resumed).equal(matrices(whole))


def test_a_file_of_format_4_predicts_what_it_did():
    path = ROOT / "tests/formats/v4-shaped.pt"
    post = Posterior.load(path, head())
    (sample,) = read(path)["samples"]
    logits = nn.functional.linear(X[:3], sample["tensors"]["weight"], sample["tensors"]["bias"])
    torch.testing.assert_close(post.predict(X[:3]).probs, logits.softmax(1))
    assert post.run["shaped"] and post.predict(X).report(Y)["accuracy"] > 0.8


def test_a_run_of_an_earlier_format_was_not_shaped():
    assert (
        read(ROOT / "tests/formats/v2-unfinished/posterior.pt")["posterior"]["run"]["shaped"]
        is False
    )


def test_a_run_of_format_3_was_not_shaped(tmp_path):
    content = read(ROOT / "tests/formats/v4-shaped.pt")
    del content["posterior"]["run"]["shaped"], content["format_version"]
    write_checkpoint(tmp_path / "old.pt", content, 3)
    assert Posterior.load(tmp_path / "old.pt", head()).run["shaped"] is False


def test_a_shaped_run_never_resumes_without_its_shape(tmp_path, monkeypatch):
    stopped(lambda folder: quick(folder=folder), tmp_path, 130)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="began with a shaped"):
        patch.setattr(rewriting, "is_sole_reader", lambda *_: False)
        quick(folder=tmp_path)
    assert quick(folder=tmp_path).run["finished"]
