"""The compiled target: against autograd, what it refuses, its threads and its cache."""

import copy
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import pairwise

import numba
import numpy as np
import pytest
import torch
from conftest import ROOT, python_path
from helpers import at_step, interrupted
from numba.core.codegen import get_host_cpu_features
from numba.core.dispatcher import Dispatcher
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import fit
from ngld_nb.chains import packs
from ngld_nb.compiled import compiled
from ngld_nb.compiled.gliding import compiled_glide
from ngld_nb.compiled.misfits import KINDS
from ngld_nb.compiled.mlp import misfit_and_gradient, scratch_for
from ngld_nb.compiled.plain import plain_mlp
from ngld_nb.compiled.target import GLIMPSE, CompiledTarget, each_chain, lands_of
from ngld_nb.compiled.tiles import CHUNK, STRIP
from ngld_nb.methods.langevin import glided
from ngld_nb.methods.metric import MAX_WIDTH, moved_by, plain_blocks, sizes, to_basis
from ngld_nb.methods.microcanonical import unit
from ngld_nb.posterior import planning
from ngld_nb.posterior.records import threads
from ngld_nb.target import assemble
from ngld_nb.target.batches import Batch
from ngld_nb.target.data import epochs_in_memory, survey
from ngld_nb.target.energy import Target
from ngld_nb.target.likelihoods import IGNORED, likelihood_of
from ngld_nb.target.network import Network, sampling_mode
from ngld_nb.target.priors import NOISE, VARIANCES, Prior, groups_of
from ngld_nb.target.starts import Maker

LIKELIHOODS = [kind.name for kind in KINDS]
ACTIVATIONS = [nn.ReLU, nn.SiLU, nn.Tanh, nn.Identity]
ACTIVATIONS += [nn.LeakyReLU, nn.ELU, nn.GELU, nn.Softplus, nn.Sigmoid]


def mlp(widths, activation=nn.SiLU, biases=None):
    layers = []
    for shape, bias in zip(pairwise(widths), biases or [True] * len(widths), strict=False):
        layers += [nn.Linear(*shape, bias=bias), activation()]
    return nn.Sequential(*layers[:-1])


def targets_for(likelihood, rows, targets):
    """y, and the number of outputs that it calls for."""
    if likelihood == "categorical":
        labels = torch.randint(targets + 1, [rows]).float()
        labels[1::5] = IGNORED
        return labels, targets + 1
    if likelihood == "bernoulli":
        labels = torch.randint(2, [rows * targets]).float()
        labels[1::5] = IGNORED
        return labels.reshape(rows, targets), targets
    if likelihood == "poisson":
        return torch.randint(6, [rows, targets]) * 1.0, targets
    return torch.randn(rows, targets), targets * (1 + (likelihood in ("heteroscedastic", "robust")))


def general_target(model, likelihood, x, y, noises=None):
    """A target on any number of rows, and the weights of three chains near the model's."""
    network, law = Network(model), likelihood_of(likelihood)
    data = survey(epochs_in_memory(Batch(x[[0, 0]], y[[0, 0]]), 2), 0)
    data = replace(data, rows=len(x), examples=[Batch(x, y)])
    groups = groups_of(network, network.tensors, x)
    weights = {n: w.detach() + 0.1 * torch.randn(3, *w.shape) for n, w in network.tensors.items()}
    weights[VARIANCES] = 0.5 + torch.rand(3, len(groups))
    rate = 0.1 + torch.rand(noises or y.shape[1]) if law.noisy else None
    if law.noisy:
        weights[NOISE] = 0.3 * torch.randn(3, len(rate))
    return Target(network, law, Prior(groups, False, rate), data), weights


def on_kernels(target, weights, workers=1):
    fast = compiled(target, weights, True, workers)
    assert isinstance(fast, CompiledTarget)
    return fast


def in_float64(target, weights):
    """Autograd's misfit and flat gradient."""
    exact = replace(target, network=Network(copy.deepcopy(target.network.model).double()))
    batch = target.data.batch(0)
    doubled = {name: w.double() for name, w in weights.items()}
    misfit, found = exact.misfit_and_gradient(
        doubled, Batch(batch.inputs.double(), batch.y.double())
    )
    return misfit, to_basis(plain_blocks(target), found)


def assert_as_autograd(target, weights, fast=None):
    """Each layer's gradient agrees, and the misfits differ by the same in every chain."""
    fast, blocks = fast or on_kernels(target, weights), plain_blocks(target)
    misfit, found = fast.misfit_and_gradient(weights, fast.data.batch(0))
    exact, expected = in_float64(target, weights)
    widths = sizes(blocks, weights)
    for a, b in zip(
        to_basis(blocks, found).split(widths, 1), expected.split(widths, 1), strict=True
    ):
        assert ((a - b).norm(dim=1) <= 2e-5 * b.norm(dim=1)).all()
    size = exact.abs().max() + target.data.rows
    assert (misfit - exact).diff().abs().max() <= 2e-6 * size < exact.diff().abs().max() / 10


def check_network(likelihood, activation, rows, hidden, targets, biases=None, noises=None):
    y, outputs = targets_for(likelihood, rows, targets)
    model = mlp([*hidden, outputs], activation, biases)
    x = torch.randn(rows, hidden[0])
    assert_as_autograd(*general_target(model, likelihood, x, y, noises))


# Against autograd


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_every_likelihood_and_activation(likelihood, activation):
    check_network(likelihood, activation, 101, [5, 16, 7], 1)
    check_network(likelihood, activation, CHUNK + 37, [3, 9], 3)


ROWS = [1, 2, 15, 16, 17, STRIP, STRIP + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK + 5]
WIDTHS = [[1], [9], [1, 1], [2, 3, 1, 2], [6, 5, 4], [7, 13, 6, 11, 12], [65, 33, 18]]
BIASES = [(False, False, False), (True, False, True), (False, True, False)]


@pytest.mark.parametrize("rows", ROWS)
def test_rows_at_the_edges_of_registers_and_chunks(rows):
    for likelihood in LIKELIHOODS:
        check_network(likelihood, nn.SiLU, rows, [4, 6], 2)


@pytest.mark.parametrize("hidden", WIDTHS, ids=str)
def test_widths_that_no_tile_divides(hidden):
    for targets in (1, 2, 5):
        check_network("student", nn.Tanh, 70, hidden, targets)
    check_network("categorical", nn.SiLU, 70, hidden, 10)


@pytest.mark.parametrize("biases", BIASES, ids=str)
def test_layers_without_a_bias(biases):
    for likelihood in ("robust", "bernoulli", "categorical"):
        check_network(likelihood, nn.SiLU, 70, [6, 5, 4], 2, biases)


@pytest.mark.parametrize("likelihood", [kind.name for kind in KINDS if kind.noisy])
def test_one_noise_for_several_targets(likelihood):
    check_network(likelihood, nn.SiLU, 70, [3, 4], 3, noises=1)


@pytest.mark.parametrize(
    ("likelihood", "gain"),
    [("categorical", 1e4), ("bernoulli", 1e4), ("robust", 1e3), ("heteroscedastic", 4)]
    + [("poisson", 8), ("gaussian", 1e4)],
)
def test_extreme_outputs(likelihood, gain):
    y, outputs = targets_for(likelihood, 90, 2)
    target, weights = general_target(mlp([3, 8, outputs]), likelihood, torch.randn(90, 3), y)
    fast = on_kernels(target, weights)
    assert_as_autograd(target, weights | {"2.weight": gain * weights["2.weight"]}, fast)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_units_far_into_their_tails(activation):
    x = torch.randn(90, 3)
    x[::9] *= 1e4
    assert_as_autograd(*general_target(mlp([3, 8, 1], activation), "student", x, x[:, :1].sin()))


@pytest.mark.parametrize("likelihood", ["gaussian", "student", "heteroscedastic", "robust"])
def test_outliers(likelihood):
    y, outputs = targets_for(likelihood, 90, 1)
    y[:3, 0] = torch.tensor([1e3, -1e6, 1e9])
    assert_as_autograd(*general_target(mlp([3, 8, outputs]), likelihood, torch.randn(90, 3), y))


@pytest.mark.parametrize("mean", [30, 1e3, 1e6])
def test_large_counts_leave_small_changes_of_the_misfit_visible(mean):
    x = torch.randn(500, 1)
    y = torch.poisson(mean * (0.1 * x).exp())
    target, weights = general_target(mlp([1, 1]), "poisson", x, y)
    width = (500 * mean) ** -0.5  # of the posterior
    weights["0.weight"] = 0.1 + width * torch.randn(3, 1, 1)
    weights["0.bias"] = float(np.log(mean)) + width * torch.randn(3, 1)
    misfit, found = on_kernels(target, weights).misfit_and_gradient(weights, target.data.batch(0))
    exact, expected = in_float64(target, weights)
    assert (misfit - exact).diff().abs().max() < 0.05
    assert width * (to_basis(plain_blocks(target), found) - expected).abs().max() < 0.05


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_a_nan_cannot_hide(likelihood, activation):
    y, outputs = targets_for(likelihood, 20, 1)
    model = mlp([3, 4, outputs], activation)
    target, weights = general_target(model, likelihood, torch.randn(20, 3), y)
    fast = on_kernels(target, weights)
    weights["0.weight"][0, 1, 1] = torch.nan
    misfit, _ = fast.misfit_and_gradient(weights, target.data.batch(0))
    assert misfit.isnan().tolist() == [True, False, False]


# The glide


def check_glide(likelihood, hidden, biases=None, rotated=True, steps=23):
    y, outputs = targets_for(likelihood, 50, 2)
    model = mlp([*hidden, outputs], nn.SiLU, biases)
    target, weights = general_target(model, likelihood, torch.randn(50, hidden[0]), y)
    target.temperature = 0.7
    blocks, plain = plain_blocks(target), plain_blocks(target)
    for block, group in zip(blocks if rotated else [], target.prior.groups, strict=False):
        rows, columns = group.layer.out_features, group.layer.in_features + len(group.names) - 1
        for side, n in [("left", rows), ("right", columns)]:
            block[side] = torch.linalg.qr(torch.randn(3, n, n)).Q if n <= MAX_WIDTH else None
    start = to_basis(plain, weights)
    kernel = {"blocks": blocks, "steps": 0.2 + 0.4 * torch.rand_like(start), "friction": 0.03}
    u, before, ends = unit(torch.randn_like(start)), copy.deepcopy(weights), []
    for each in (on_kernels(target, weights), target):
        torch.manual_seed(1)
        ends.append(glided(each, kernel, weights, u, steps))
    torch.testing.assert_close(weights, before, rtol=0, atol=0)
    found, expected = ends
    assert (to_basis(plain, expected.weights) - start).norm(dim=1).min() > 0.1
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-3)
    torch.testing.assert_close(found.u, expected.u, rtol=0, atol=1e-3)
    torch.testing.assert_close(found[2:], expected[2:], rtol=0.01, atol=1e-7)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_the_glide_follows_the_general_one(likelihood):
    check_glide(likelihood, [10, 16, 5])


def test_glides_without_rotations_or_biases_and_of_one_step():
    check_glide("gaussian", [3, 9], rotated=False)
    check_glide("categorical", [8, 25, 3], BIASES[2])
    check_glide("robust", [2], steps=1)
    assert len(compiled_glide.signatures) == len(misfit_and_gradient.signatures) == 1


@pytest.mark.parametrize("hidden", [[MAX_WIDTH, 4], [3, MAX_WIDTH + 1]])
def test_glides_with_a_side_that_is_too_wide_to_rotate(hidden):
    check_glide("gaussian", hidden)


def test_a_side_that_is_not_rotated_takes_no_memory():
    x, (y, outputs) = torch.randn(4, 3000), targets_for("categorical", 4, 1)
    target, weights = general_target(mlp([3000, outputs]), "categorical", x, y)
    blocks, fast = plain_blocks(target), on_kernels(target, weights)
    kernel = {"blocks": blocks, "steps": to_basis(blocks, weights), "friction": 0.0}
    land = lands_of(fast, kernel, weights, 0)(0, scratch_for(fast.table))
    assert (land.left.size, land.right.size, land.right_flipped.size) == (outputs**2, 0, 0)


# Which models are taken


class Net(nn.Module):
    """Three layers, and any forward pass."""

    def __init__(self, function=None, **replaced):
        super().__init__()
        layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 1)}
        for name, layer in (layers | replaced).items():
            setattr(self, name, layer)
        self.function = function or (lambda m, x: m.c(m.b(m.a(x).relu()).relu()))

    def forward(self, x):
        return self.function(self, x)


def between(function, **parts):
    return Net(lambda m, x: m.c(m.b(function(m.a(x))).tanh()), **parts)


def after(function):
    return Net(lambda m, x: function(m.c(m.b(m.a(x).relu()).relu())))


def changed(change):
    model = Net()
    change(model)
    return model


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Ranks(nn.Module):
    """A first step that has buffers only."""

    def __init__(self):
        super().__init__()
        self.register_buffer("knots", torch.linspace(-3, 3, 50))

    def forward(self, x):
        return torch.cat([x, torch.searchsorted(self.knots, x.contiguous()) / 50], 1)


def unseen(function):
    """As TorchScript would run it."""

    def run(*arguments):
        with torch._C.DisableTorchFunction():
            return function(*arguments)

    return run


def in_bfloat16(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.c(m.b(m.a(x).relu()).relu())


X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, 0].sin() + X[:, 1]
PLAIN = {
    "methods": Net,
    "functions": lambda: Net(lambda m, x: m.c(torch.tanh(m.b(F.silu(m.a(x)))))),
    "F.tanh": lambda: between(F.tanh),
    "a keyword": lambda: Net(lambda m, x: m.c(m.b(input=m.a(x).relu()))),
    "ReLU in place": lambda: mlp([4, 5, 1], lambda: nn.ReLU(inplace=True)),
    "SiLU in place": lambda: mlp([4, 5, 1], lambda: nn.SiLU(inplace=True)),
    "a leaky ReLU": lambda: between(F.leaky_relu),
    "a leakier one in place": lambda: between(lambda z: F.leaky_relu(z, 0.3, True)),
    "an ELU": lambda: between(lambda z: F.elu(z, 0.5)),
    "a GELU": lambda: between(nn.GELU()),
    "a softplus": lambda: between(nn.Softplus()),
    "a sigmoid": lambda: between(nn.Sigmoid()),
    "relu_": lambda: between(torch.Tensor.relu_),
    "dropout": lambda: mlp([4, 5, 1], lambda: nn.Sequential(nn.ReLU(), nn.Dropout())).train(),
    "squeeze": lambda: after(torch.squeeze),
    "flatten": lambda: nn.Sequential(nn.Flatten(), mlp([4, 5, 1]), nn.Flatten(0)),
    "view": lambda: after(lambda f: f.view(f.size(0))),
    "a column": lambda: after(lambda f: f[:, 0]),
    "a cast of the input": lambda: Net(lambda m, x: m.c(m.b(m.a(x.to(m.a.weight.dtype))))),
    "buffers first": lambda: nn.Sequential(Ranks(), *mlp([8, 5, 5, 1])),
    "a frozen first layer": lambda: changed(lambda m: m.a.requires_grad_(False)),
    "a branch on the input": lambda: Net(lambda m, x: m.c(m.b(m.a(-x if x.max() > 0 else x)))),
    "a hook that only looks": lambda: changed(lambda m: m.b.register_forward_hook(lambda *_: None)),
}
NOT_PLAIN = {
    "a hook": lambda: changed(lambda m: m.b.register_forward_hook(lambda _, x, z: 1.0001 * z)),
    "a pre-hook": lambda: changed(lambda m: m.b.register_forward_pre_hook(lambda _, x: x[0] + 1)),
    "a layer that is never called": lambda: Net(lambda m, x: m.c(F.linear(m.a(x), m.b.weight))),
    "a subclass": lambda: Net(b=Doubling(4, 4)),
    "weight norm": lambda: changed(lambda m: parametrizations.weight_norm(m.b)),
    "an orthogonal layer": lambda: changed(lambda m: parametrizations.orthogonal(m.b)),
    "tied weights": lambda: changed(lambda m: setattr(m.b, "weight", m.a.weight)),
    "a tied bias": lambda: changed(lambda m: setattr(m.b, "bias", m.a.bias)),
    "a layer used twice": lambda: Net(lambda m, x: m.c(m.b(m.b(m.a(x).relu()).relu()))),
    "an unused layer": lambda: Net(lambda m, x: m.c(m.a(x).relu())),
    "another order": lambda: Net(lambda m, x: m.c(m.a(m.b(x).relu()).relu())),
    "a residual": lambda: between(lambda z: z + z.relu()),
    "a skip from the input": lambda: Net(lambda m, x: m.c(m.b(m.a(x).relu() + x))),
    "a discarded layer": lambda: Net(lambda m, x: m.c(m.b((m.a(x), x)[1]))),
    "a discarded activation": lambda: between(lambda z: (z.relu(), z)[1]),
    "two activations": lambda: between(lambda z: z.relu().tanh()),
    "a last activation": lambda: after(F.silu),
    "a clamp not yet reached": lambda: between(lambda z: z.clamp(max=1e3)),
    "an unseen clamp": lambda: between(unseen(lambda z: z.clamp_(max=1e3))),
    "an unseen last clamp": lambda: after(unseen(lambda z: z.clamp_(max=1e3))),
    "a ReLU6": lambda: between(F.relu6),
    "an approximate GELU": lambda: between(nn.GELU("tanh")),
    "a steeper softplus": lambda: between(nn.Softplus(1.001)),
    "a softplus that is cut short": lambda: between(lambda z: F.softplus(z, threshold=10)),
    "a branch on the units": lambda: between(lambda z: z.relu() if z.max() < 1e3 else z),
    "a branch on the weights": lambda: Net(
        lambda m, x: m.c(m.b(m.a(x if m.c.weight.max() < 1e3 else -x)))
    ),
    "a dropout that stays on": lambda: between(lambda z: F.dropout(z, 1e-12)),
    "a detached layer": lambda: between(torch.Tensor.detach),
    "a frozen middle layer": lambda: changed(lambda m: m.b.requires_grad_(False)),
    "a frozen bias": lambda: changed(lambda m: m.b.bias.requires_grad_(False)),
    "a frozen matrix": lambda: changed(lambda m: m.a.weight.requires_grad_(False)),
    "a layer norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)),
    "permuted units": lambda: between(lambda z: z[:, [1, 0, 2, 3]]),
    "some of the units": lambda: between(lambda z: z[:, :2], b=nn.Linear(2, 4)),
    "reversed rows": lambda: after(lambda f: f[list(range(len(f)))[::-1]]),
    "a scaled output": lambda: after(lambda f: 2 * f),
    "half precision": lambda: Net(in_bfloat16),
}


def problem_of(make, likelihood="gaussian", data=(X, Y), forward=None, batch_size=64, **options):
    law = likelihood_of(likelihood)
    found = assemble(Maker(make, forward, 0), data, law, chains=2, batch_size=batch_size, **options)
    return found.target, found.weights


def is_traced(target):
    with sampling_mode(target.network.model):
        return bool(plain_mlp(target.network, target.prior.groups, target.data.batch(0).inputs))


def assert_taken(target, weights):
    fast, blocks = on_kernels(target, weights), plain_blocks(target)
    far = moved_by(blocks, weights, torch.randn_like(to_basis(blocks, weights)))
    with sampling_mode(target.network.model):
        found, expected = (t.gradient(far, fast.data.batch(0)) for t in (fast, target))
    found, expected = to_basis(blocks, found), to_basis(blocks, expected)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", PLAIN)
def test_plain_models_are_taken(name):
    assert_taken(*problem_of(PLAIN[name]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NOT_PLAIN)
def test_the_tracer_alone_refuses_the_others(name):
    target, weights = problem_of(NOT_PLAIN[name])
    assert not is_traced(target)
    assert compiled(target, weights, True, 1) is target


def test_outputs_that_are_folded_into_a_grid_are_refused():
    def make():
        return Net(lambda m, x: m.c(m.b(m.a(x))).view(-1, 2, 3), c=nn.Linear(4, 6))

    assert not is_traced(problem_of(make, "categorical", (X, (X[:, :2] > 0).long()))[0])


def test_the_check_against_autograd_catches_what_the_tracer_cannot_see():
    def make():
        def scale(m, x):
            return m.c(m.b(m.a(unseen(lambda: x * (1 + m.c.weight))()).relu()).relu())

        model = Net(scale)
        nn.init.zeros_(model.c.weight)
        return model

    target, weights = problem_of(make)
    assert is_traced(target) and compiled(target, weights, True, 1) is target


def test_params_and_forward():
    for params in ("last_layer", ["b", "c"]):
        assert_taken(*problem_of(Net, params=params))
    for params in (["a"], ["a", "c"], ["b.weight", "c"], ["b.bias", "c"]):
        assert not is_traced(problem_of(Net, params=params)[0])

    def make():
        return after(lambda f: {"f": f})

    assert_taken(*problem_of(make, forward=lambda model, x: model(x.cos())["f"]))
    assert not is_traced(problem_of(make, forward=lambda model, x: model(x)["f"] + 1)[0])


def test_what_lies_beyond_the_limits_is_left_alone():
    for (target, weights), may_join in [
        (problem_of(Net, batch_size=10), False),
        (problem_of(lambda: Net().double()), True),
        (problem_of(lambda: mlp([4, 250, 250, 1])), True),
        (problem_of(Net, lambda f: torch.distributions.Normal(f, 1.0)), True),
        (problem_of(Net, data=({"x": X}, Y)), True),
    ]:
        assert compiled(target, weights, may_join, 1) is target


def test_batches_are_joined_with_every_row_once():
    target, weights = problem_of(Net, batch_size=7)
    whole, _ = problem_of(Net)
    fast = on_kernels(target, weights)
    found, expected = (t.gradient(weights, t.data.batch(0)) for t in (fast, whole))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_glimpse_stands_for_all_the_rows():
    x = torch.randn(3 * GLIMPSE, 2)
    fast = on_kernels(*general_target(mlp([2, 1]), "gaussian", x, x[:, :1]))
    some, weight = fast.glimpse(fast.data.batch(0))
    assert some.rows * weight == len(x) > some.rows and some.y.equal(some.inputs[:, :1])


# Threads


def run(rows=3000, **options):
    x = torch.randn(rows, 12, generator=torch.Generator().manual_seed(0))
    settings = {"likelihood": "robust", "steps": 200, "chains": 3, "progress": False} | options
    y = x[:, 0].sin() + x[:, 1]
    post = fit(lambda: mlp([12, 17, 17, 2]), (x, y), **settings)
    with threads(1):
        return post.draws(x[:20])


@pytest.fixture
def chosen(monkeypatch):
    """The targets that `fit` has sampled."""
    found = []

    def spy(*arguments):
        found.append(compiled(*arguments))
        return found[-1]

    monkeypatch.setattr(planning, "compiled", spy)
    return found


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"rows": 40_001, "batch_size": 40_001, "steps": 100, "chains": 2}, {"method": "hmc"}],
    ids=str,
)
def test_the_number_of_threads_changes_no_bit(options, chosen):
    samples = []
    for count in (1, 2, 5):
        with threads(count):
            samples.append(run(**options))
            assert torch.get_num_threads() == chosen[-1].workers == count
    assert samples[0].equal(samples[1]) and samples[0].equal(samples[2])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_resumes_on_other_threads_with_the_same_bits(chosen, tmp_path):
    whole = run()
    for count, stop in [(2, 30), (3, 120)]:
        with threads(count), interrupted(at_step(stop)):
            run(folder=tmp_path)
    assert run(folder=tmp_path).equal(whole)
    assert all(isinstance(target, CompiledTarget) for target in chosen)


def test_under_an_optimiser_a_loader_keeps_its_batches(chosen):
    loader = DataLoader(TensorDataset(X, Y), 10, shuffle=True)
    fit(Net, loader, likelihood="gaussian", method="map", steps=100, progress=False)
    assert chosen[0].data.per_epoch == 4 and not isinstance(chosen[0], CompiledTarget)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("activation", "rows", "method", "joined"),
    [
        (nn.GELU, 600, "langevin", True),
        (nn.GELU, 600, "map", False),
        (nn.GELU, 12_000, "langevin", False),
        (nn.ReLU, 12_000, "langevin", True),
    ],
)
def test_only_some_activations_have_a_long_table_joined(activation, rows, method, joined, chosen):
    x = torch.randn(rows, 4)
    options = {"method": method, "chains": 1, "steps": 100, "progress": False}
    fit(lambda: mlp([4, 5, 2], activation), (x, x[:, 0] > 0), **options)
    assert isinstance(chosen[-1], CompiledTarget) == joined == chosen[-1].data.is_whole


def test_chains_run_side_by_side():
    table, meeting = on_kernels(*problem_of(Net)).table, threading.Barrier(3, timeout=60)

    def work(chain, scratch):
        meeting.wait()
        return chain, scratch

    chains, scratches = zip(*each_chain(work, table, 6, 10**6, workers=3), strict=True)
    assert chains == (0, 1, 2, 3, 4, 5) and len(set(map(id, scratches))) == 3


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_ends_long_work_inside_the_kernel(workers):
    target, weights = problem_of(Net)
    table, w = on_kernels(target, weights).table, to_basis(plain_blocks(target), weights)[0].numpy()
    begun, skipped, meeting = [], [], threading.Barrier(workers, timeout=60)

    def work(chain, scratch):
        begun.append(chain)
        meeting.wait()
        if chain == 0:
            threading.Event().wait(0.1)  # for the pool to have started every thread
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        costs = (misfit_and_gradient(table, scratch, w, w.copy()) for _ in range(10**6))
        skipped.append(0 in costs)

    assert misfit_and_gradient(table, scratch_for(table), w, w.copy()) != 0
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            each_chain(work, table, 8, 10**9, workers)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(begun) == workers and skipped == [True] * workers


# Other processors, the cache, and no compiler


def python(code, folder=ROOT, **variables):
    """What a new process prints, on standard output and on standard error."""
    paths = {"PYTHONPATH": python_path(folder, ROOT / "tests")}
    env = {
        key: value for key, value in (os.environ | paths | variables).items() if value is not None
    }
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


NARROW = """
from test_compiled import *

torch.manual_seed(0)
assert packs.WIDE == 8
for likelihood in LIKELIHOODS:
    for activation in ACTIVATIONS:
        test_every_likelihood_and_activation(likelihood, activation)
for rows in ROWS:
    test_rows_at_the_edges_of_registers_and_chunks(rows)
for hidden in WIDTHS:
    test_widths_that_no_tile_divides(hidden)
test_large_counts_leave_small_changes_of_the_misfit_visible(1e6)
check_glide("robust", [10, 16, 5])
"""


@pytest.mark.parametrize("processor", ["without AVX-512", "generic"])
def test_narrower_registers(processor):
    if processor == "generic":
        python(NARROW, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    else:
        python(NARROW, NUMBA_CPU_FEATURES=get_host_cpu_features().replace("+avx512", "-avx512"))


FITS = """
import torch
from torch import nn
from ngld_nb import fit
from ngld_nb.posterior import planning

def spy(*arguments, compiled=planning.compiled):
    target = compiled(*arguments)
    print(type(target).__name__)
    return target

planning.compiled = spy
x = torch.linspace(-1, 1, 30)[:, None]
for likelihood, y in [("student", x.sin()), ("bernoulli", x > 0)]:
    post = fit(lambda: nn.Linear(1, 1), (x, y), likelihood=likelihood, steps=100, progress=False)
    print(float(post.draws(x).square().sum()))
"""


def test_a_package_that_cannot_be_written_to_compiles_once_and_says_so(tmp_path):
    package = tmp_path / "ngld_nb"
    shutil.copytree(ROOT / "ngld_nb", package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()  # a file stops even the superuser
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": None}
    first, second = (python(FITS, tmp_path, **home) for _ in range(2))
    assert first[0] == second[0] and first[0][::2] == ["CompiledTarget"] * 2
    assert [said.count("Compiling") for _, said in (first, second)] == [1, 0]


def test_an_edit_to_any_compiled_source_renames_the_cached_code(tmp_path):
    package = tmp_path / "ngld_nb"
    shutil.copytree(ROOT / "ngld_nb", package, ignore=shutil.ignore_patterns("__pycache__"))
    digest = packs._source_digest(package)
    assert all(
        digest in str(k._cache._cache_file._index_name)
        for k in (compiled_glide, misfit_and_gradient)
    )
    others = [
        "methods/microcanonical",
        "target/likelihoods/robust",
        "chains/product",
        "chains/packs",
    ]
    for source in [*package.glob("compiled/*.py"), *(package / f"{name}.py" for name in others)]:
        source.write_bytes(source.read_bytes() + b"\n")
        before, digest = digest, packs._source_digest(package)
        assert digest != before, source


def test_fit_without_numba():
    printed, said = python(FITS, NUMBA_DISABLE_JIT="1")
    assert printed[::2] == ["Target"] * 2 and "Compiling" not in said and "Numba" not in said
    again, said = python("import sys; sys.modules['numba'] = None" + FITS)
    assert again == printed and "Numba cannot be imported" in said


def test_a_kernel_that_does_not_compile_leaves_the_general_path(monkeypatch):
    def fail(*_):
        raise RuntimeError("LLVM IR parsing error")

    monkeypatch.setattr(packs, "_FAILED", set())
    monkeypatch.setattr(Dispatcher, "signatures", [])
    monkeypatch.setattr(Dispatcher, "compile", fail)
    target, weights = problem_of(Net)
    with pytest.warns(RuntimeWarning, match=f"Numba {numba.__version__} could not compile"):
        assert compiled(target, weights, True, 1) is target
