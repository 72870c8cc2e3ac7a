"""`fit`, on problems whose answers are known, and on data as people have it."""

import copy
import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior, fit
from ngld_nb.methods import langevin, underdamped
from ngld_nb.optim import Diverged

pytestmark = pytest.mark.filterwarnings("ignore:Of .* blocks of steps")  # runs of 100 steps

generator = torch.Generator().manual_seed(0)
X = torch.randn(200, 3, generator=generator) @ torch.randn(3, 3, generator=generator)
Y = X @ torch.tensor([1.0, -2.0, 0.5]) + 0.3 * torch.randn(200, generator=generator)
BRIEF = {"likelihood": "gaussian", "chains": 1, "steps": 100, "progress": False}


def line():
    return nn.Linear(3, 1)


def mlp(inputs=3, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 10), nn.ReLU(), nn.Linear(10, outputs))


@pytest.mark.parametrize("batch_size", [200, 40])
def test_a_linear_model_gets_the_least_squares_posterior(batch_size):
    """With 200 rows the default prior hardly matters."""
    design, far = nn.functional.pad(X, (0, 1), value=1).double(), 5 * torch.randn(5, 3)
    at = nn.functional.pad(far, (0, 1), value=1).double()
    w = torch.linalg.lstsq(design, Y.double()[:, None]).solution[:, 0]
    noise = ((design @ w - Y).square().sum() / 196).sqrt()
    std = noise * ((at @ (design.T @ design).inverse()) * at).sum(1).sqrt()

    post = fit(line, (X, Y), **BRIEF | {"steps": 4000, "chains": 2, "batch_size": batch_size})
    found, diagnosis = post.predict(far), post.diagnose(far)
    assert ((found.mean - at @ w) / std).abs().max() < 4 / 100**0.5
    ratio, error = (found.samples.var(0) / std**2).mean(), 4 * (2 / 300) ** 0.5
    assert 1 - error < ratio < 1 + error
    assert found.noise_std.mean().item() == pytest.approx(noise.item(), rel=0.05)
    assert 0.8 < diagnosis.temperature < 1.2


def test_the_answer_is_in_the_original_units(tmp_path):
    x, y = X.double(), Y.double()
    plain = fit(line, (x, y), **BRIEF).predict(x)
    fit(line, (1e3 * x + 1e9, 1e-4 * y - 7), **BRIEF).save(tmp_path / "post.pt")
    scaled = Posterior.load(tmp_path / "post.pt", line()).predict(1e3 * x + 1e9)
    for a, b in zip(
        [scaled.mean, *scaled.interval()], [plain.mean, *plain.interval()], strict=True
    ):
        torch.testing.assert_close((a + 7) * 1e4, b, rtol=0, atol=1e-3)
    torch.testing.assert_close(
        scaled.log_prob(1e-4 * y - 7), plain.log_prob(y) + math.log(1e4), rtol=0, atol=1e-2
    )


def test_each_output_learns_its_own_noise():
    y = torch.stack([X[:, 0], 100 * X[:, 1]], 1) + torch.tensor([1.0, 5.0]) * torch.randn(200, 2)
    found = fit(lambda: nn.Linear(3, 2), (X, y), **BRIEF | {"steps": 2000}).predict(X)
    assert found.mean.shape == (200, 2) and found.log_prob(y).shape == (200,)
    assert found.noise_std.mean((0, 1)).tolist() == pytest.approx([1, 5], rel=4 / 400**0.5)


@pytest.mark.parametrize("loader", [False, True])
def test_classification_of_a_raw_table(loader):
    x, y = map(torch.tensor, load_wine(return_X_y=True))
    data = (
        DataLoader(TensorDataset(x[::2], y[::2]), 22, True) if loader else (x[::2], y[::2].float())
    )
    post = fit(lambda: mlp(13, 3), data, chains=2, steps=800, progress=False)
    scores = post.predict(x[1::2]).report(y[1::2])
    assert scores["accuracy"] > 0.93 and scores["nll"] < 0.2


def test_tokens_batchnorm_and_dropout():
    def make():
        return nn.Sequential(
            nn.Embedding(5, 4), nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(0.9), mlp(8, 2)
        )

    tokens = torch.randint(5, (200, 2))
    y = tokens[:, 0] % 2
    post = fit(make, (tokens, y), chains=1, steps=400, progress=False)
    assert post.predict(tokens).report(y)["accuracy"] > 0.95
    assert post.model[2].num_batches_tracked > 400


@pytest.mark.parametrize("oddity", ["unused layer", "second name", "layer norm"])
def test_odd_models_find_the_noise(oddity):
    def make():
        model = mlp()
        if oddity == "unused layer":
            model[0].spare = nn.Linear(200, 100)
        elif oddity == "second name":
            model[1].alias = model[2]
        else:
            model.insert(1, nn.LayerNorm(10))
        return model

    found = fit(make, (X, Y), **BRIEF | {"steps": 1000}).predict(X)
    assert found.noise_std.mean().item() == pytest.approx(0.3, rel=4 / 400**0.5)


def test_a_frozen_backbone_is_not_touched():
    backbone = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)).requires_grad_(False)
    before = copy.deepcopy(backbone.state_dict())
    fit(lambda: nn.Sequential(backbone, nn.Linear(5, 1)), (X, Y), **BRIEF)
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert backbone[1].training


def test_dropout_in_a_recurrent_layer_is_off():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    def samples(dropout):
        post = fit(
            lambda: Recurrent(1, 1, 2, batch_first=True, dropout=dropout),
            (X[..., None], Y),
            **BRIEF,
        )
        assert post.model.dropout == dropout
        return post.predict(X[..., None]).samples

    assert samples(0.5).equal(samples(0.0))


def test_samples_span_the_whole_run():
    few, every = (fit(line, (X, Y), **BRIEF, samples=n).predict(X).samples for n in (5, 8))
    assert len(few) == 5 and few[[0, -1]].equal(every[[0, -1]])


def test_whole_numbers_keep_their_digits_and_one_column_needs_no_axis():
    y = (100 * X[:, 0]).long()
    near, far = (
        fit(lambda: nn.Linear(1, 1), (X[:, 0], y + shift), **BRIEF, standardise=False).predict(
            X[:, 0]
        )
        for shift in (0, 1_700_000_000)
    )
    torch.testing.assert_close(far.mean - 1_700_000_000, near.mean, rtol=0, atol=0.01)


def test_containers_and_column_order_do_not_matter():
    table = pd.DataFrame({"a": range(40), "b": [True, False] * 20, "constant": 3.5})
    y = pd.Series(np.sin(range(40)), index=range(40, 0, -1))
    clean = fit(line, (torch.tensor(table.to_numpy(float)), torch.tensor(y.values)), **BRIEF)
    post = fit(line, [table, y], **BRIEF)
    assert post.predict(table[["constant", "b", "a"]]).mean.equal(clean.predict(table).mean)
    column = fit(line, (table.values.tolist(), y.to_frame()), **BRIEF)
    assert column.predict(table).mean.equal(clean.predict(table).mean[:, None])
    with pytest.raises(ValueError, match="but the fit had"):
        post.predict(table.assign(y=1))
    with pytest.raises(ValueError, match=r"must be \(rows, 3\)"):
        post.predict([1.0, 2.0, 3.0])


def test_the_seed_decides_for_a_layer_that_learns_from_random_rows():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, x):
            if self.training:
                self.mean.lerp_(x.detach()[torch.randint(len(x), (4,))].mean(), 0.1)
            return x - self.mean

    found = []
    for seed in range(2):
        state = torch.manual_seed(seed).get_state()
        post = fit(lambda: nn.Sequential(Centre(), mlp()), (X, Y), method="swag", **BRIEF)
        assert torch.get_rng_state().equal(state)
        found.append(post.predict(X).samples)
    assert found[0].equal(found[1])


def test_the_seed_decides_and_torch_is_left_alone(tmp_path, capsys):
    state, options = torch.get_rng_state(), BRIEF | {"chains": 2, "batch_size": 50, "samples": 3}
    first = fit(mlp, (X, Y), **options).predict(X).samples
    assert torch.get_rng_state().equal(state) and not capsys.readouterr().err
    torch.manual_seed(1)
    with torch.no_grad():
        again = fit(mlp, (X, Y), **options | {"folder": tmp_path, "progress": True})
    assert again.predict(X).samples.equal(first)
    assert len(first) == len([*tmp_path.glob("sample-*")]) == 6
    assert "Sampling: 100%" in capsys.readouterr().err
    assert not fit(mlp, (X, Y), **options, seed=1).predict(X).samples.equal(first)
    assert not first[:3].equal(first[3:])
    assert not any(module._forward_hooks for module in again.model.modules())


@pytest.mark.parametrize("harm", [math.nan, 1e4])
def test_a_block_that_goes_wrong_is_undone(harm, monkeypatch):
    walk, harmed = underdamped.walk, set(range(600, 650, 10))

    def sabotage(target, state, *rest):
        if state["step"] in harmed:
            harmed.remove(state["step"])
            state["weights"]["weight"] += harm
        return walk(target, state, *rest)

    monkeypatch.setattr(underdamped, "walk", sabotage)
    with pytest.warns(UserWarning, match="fit undid 5,"):
        post = fit(line, (X, Y), **BRIEF | {"steps": 1000, "batch_size": 100})
    assert post.predict(X).report(Y)["rmse"] < 0.35


@pytest.mark.parametrize("harm", [math.nan, 1e4])
def test_a_glide_that_goes_wrong_is_undone(harm, monkeypatch):
    glided, calls = langevin.glided, itertools.count()

    def sabotage(target, kernel, weights, *rest):
        if next(calls) in range(50, 60, 2):
            weights = weights | {"weight": weights["weight"] + harm}
        return glided(target, kernel, weights, *rest)

    monkeypatch.setattr(langevin, "glided", sabotage)
    with pytest.warns(UserWarning, match="fit undid 5,"):
        post = fit(line, (X, Y), **BRIEF | {"steps": 1000})
    assert post.predict(X).report(Y)["rmse"] < 0.35


def test_a_model_that_no_step_size_can_train():
    def make():
        model = line()
        model.register_forward_hook(lambda _, x, f: f + (0 * f).sqrt())  # its gradient is NaN
        return model

    with pytest.raises(Diverged, match="No step size is stable"):
        fit(make, (X, Y), **BRIEF)


def with_a_random_constant():
    model, constant = line(), torch.randn(())
    model.register_forward_hook(lambda _, x, f: f + constant)
    return model


SHARED = line()
CLASSES = {"likelihood": "categorical"}


@pytest.mark.parametrize(
    ("make", "data", "options", "message"),
    [
        (SHARED.state_dict(), (X, Y), {}, "function that returns a new"),
        (lambda: SHARED, (X, Y), {}, "same weights twice"),
        (with_a_random_constant, (X, Y), {}, "persistent buffer"),
        (lambda: mlp(3, 2).append(nn.Softmax(1)), (X, Y > 0), CLASSES, "drop its softmax"),
        (nn.ReLU, (X, Y), {}, "no trainable"),
        (line, X, {}, "must be a pair"),
        (line, DataLoader(X), {}, "must be a pair"),
        (line, (X, Y[:5]), {}, "200 rows but y has 5"),
        (line, (X[:1], Y[:1]), {}, "at least 2 rows"),
        (line, (X, Y.where(torch.arange(200) != 7, math.nan)), {}, "nothing but NaN in row 7"),
        (line, (X, ["cat"] * 200), {}, "Encode any text"),
        (lambda: nn.Linear(3, 2), (X, Y), {}, "the mean alone"),
        (lambda: nn.Linear(3, 2), (X, Y), CLASSES, 'likelihood="gaussian"'),
        (line, (X, Y > 0), CLASSES, "two or more classes"),
        (lambda: nn.Linear(3, 2), (X, (Y > 0) + 1), CLASSES, "Number the classes from 0"),
        (line, DataLoader(TensorDataset(X, Y)), {"batch_size": 5}, "its own batch size"),
        (line, (X, Y), {"likelihood": "normal"}, "categorical, gaussian"),
        (line, (X, Y), {"steps": 10}, "at least 100"),
        (line, (X, Y), {"chains": 0}, "chains must"),
    ],
)
def test_refusals(make, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(make, data, **BRIEF | options)
