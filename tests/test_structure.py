"""Models that work in the data's own units, and fits that pass through their rows."""

import warnings
from unittest.mock import patch

import pytest
import torch
from helpers import Custom, assert_resumes
from torch import nn

from ngld_nb import fit
from ngld_nb.target import own_units
from ngld_nb.target.network import Network
from ngld_nb.target.padding import padding_in

QUICK = {"steps": 600, "chains": 1, "samples": 20, "progress": False}
GAUSSIAN = QUICK | {"likelihood": "gaussian"}


def mlp(inputs, outputs=1, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def with_exposure():
    return Custom(lambda m, x: m.net(x[:, :1]) + x[:, 1:], net=nn.Linear(1, 1))


def counts():
    x = torch.stack([100 + 10 * torch.randn(200), 5 * torch.rand(200)], 1)
    return x, torch.poisson((0.05 * (x[:, 0] - 100) + x[:, 1]).exp())


def test_an_exposure_keeps_its_scale_and_the_other_columns_get_theirs():
    post = fit(with_exposure, counts(), likelihood="poisson", **QUICK)
    new = torch.tensor([[100.0, 1.0], [100.0, 4.0], [110.0, 4.0]])
    expected = torch.tensor([1.0, 4.0, 4.5]).exp()
    torch.testing.assert_close(post.predict(new).mean.flatten(), expected, rtol=0.1, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_began_by_scaling_an_offset_goes_on_so(tmp_path):
    data = counts()

    def run(**options):
        return fit(with_exposure, data, likelihood="poisson", **QUICK | options).draws(data[0])

    old_rule = patch.object(own_units, "roles_of", return_value=None)
    assert_resumes(run, tmp_path, old_rule)


def test_a_classifier_by_distances_has_no_offsets():
    def make():
        centres = nn.Parameter(torch.randn(2, 2))
        return Custom(lambda m, x: -(x[:, None] - m.centres).square().sum(2), centres=centres)

    y = torch.arange(100) % 2
    x = 500 + torch.randn(100, 2) + 4 * y[:, None]
    assert fit(make, (x, y), **QUICK).predict(x).report(y)["accuracy"] > 0.95


def test_a_solver_whose_path_leaves_its_start_gets_y_as_it_is():
    def solve(slope, z):
        for _ in range(3):
            z = z + 0.5 * slope(z)
        return z

    x = 1 + 2 * torch.rand(80, 2)
    y = solve(lambda z: z @ torch.tensor([[-0.3, -1.5], [1.5, -0.3]]), x)

    def make():
        return Custom(lambda m, x: solve(m.net, x), net=nn.Linear(2, 2))

    post = fit(make, (x, y + 0.05 * torch.randn(80, 2)), standardise=False, **GAUSSIAN)
    assert (post.predict(x).mean - y).square().mean().sqrt() < 0.05
    torch.testing.assert_close(post.model(x), post.draws(x)[0, -1])


def test_a_boundary_that_centring_would_move_is_warned_of(recwarn):
    x = torch.rand(60, 1)
    data = x, (torch.pi * x).sin() + 0.02 * torch.randn(60, 1)

    def make():
        return Custom(lambda m, x: x * (1 - x) * m.net(x), net=mlp(1))

    post = fit(make, data, standardise=False, prior=1, **GAUSSIAN)
    assert not post.predict([[0.0], [1.0]]).mean.any()
    assert not [w for w in recwarn if "centres y" in str(w.message)]
    with pytest.warns(UserWarning, match="an output of 0 stands for the mean"):
        fit(make, data, standardise=False, **GAUSSIAN)


def force(model, x, tracked=True, differentiable=True):
    with torch.set_grad_enabled(tracked):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=differentiable)[0]


@pytest.mark.parametrize(
    ("mistake", "advice"), [("tracked", "enable_grad"), ("differentiable", "create_graph=True")]
)
def test_a_force_that_autograd_cannot_reach_says_why(mistake, advice):
    def forward(model, x):
        return force(model, x, **{mistake: False})

    with pytest.raises(ValueError, match=advice):
        fit(lambda: mlp(2), (torch.randn(20, 2), torch.randn(20, 2)), forward=forward, **GAUSSIAN)


@pytest.mark.parametrize(
    ("options", "memorises"),
    [({"temperature": 0.1, "prior": 1}, True), ({"method": "map", "prior": 1}, True), ({}, False)],
)
def test_a_fit_that_takes_its_noise_for_zero_is_warned_of(options, memorises, recwarn):
    x = torch.randn(700, 20)
    y = x[:, 0] + 2 * torch.randn(700)

    def make():
        return nn.Sequential(nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 1))

    post = fit(make, (x[:200], y[:200]), **GAUSSIAN | {"steps": 2000} | options)
    low, high = (end.flatten() for end in post.predict(x[200:]).interval())
    assert bool(((low < y[200:]) & (y[200:] < high)).float().mean() < 0.7) == memorises
    assert any("passes almost exactly" in str(w.message) for w in recwarn) == memorises
    assert ("beats a constant" in post.diagnose(x[200:]).advice) != memorises


def deep_set(is_there):
    def mean(model, x):
        mask = is_there(x)
        each = model.net(x[..., None])[..., 0] * mask
        return each.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)

    return lambda: Custom(mean, net=mlp(1))


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
@pytest.mark.parametrize(
    ("padding", "is_there"),
    [(0, lambda x: x != 0), (0, lambda x: x > 0), (-1, lambda x: x >= 0), (99, lambda x: x < 9)],
)
def test_padding_that_standardising_would_hide_is_warned_of(padding, is_there):
    values, there = 1 + 4 * torch.rand(100, 6), torch.arange(6) < torch.randint(2, 7, (100, 1))
    data = values.where(there, padding), (values.sin() * there).sum(1) / there.sum(1)
    options = GAUSSIAN | {"steps": 100}
    with pytest.warns(UserWarning, match=f"singles out the value {padding} in column 2"):
        fit(deep_set(is_there), data, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model singles")
        fit(deep_set(is_there), data, standardise=False, **options)


@pytest.mark.parametrize("width", [1, 2, 8])
def test_a_dead_relu_is_not_taken_for_padding(width):
    x = torch.stack([torch.rand(60) < 0.3, torch.poisson(torch.ones(60)), torch.randn(60)], 1)
    for _ in range(30):
        towers = {
            name: nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Linear(width, 1))
            for name in "abc"
        }
        model = Custom(lambda m, x: m.a(x[:, :1]) + m.b(x[:, 1:2]) + m.c(x[:, 2:]), **towers)
        assert padding_in(Network(model), x, torch.ones(3)) is None


def test_nor_is_one_whose_kink_lies_just_above_the_commonest_value():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    model[0].weight.data, model[0].bias.data = torch.eye(2), torch.tensor([-0.5, 1.0])
    apart = Network(model, lambda m, x: m[1:](x * m[0].weight.diagonal() + m[0].bias))
    x = torch.stack([(torch.arange(20.0) - 14).clamp(min=0), torch.rand(20)], 1)
    assert padding_in(apart, x, torch.ones(2)) is None


def padding_under(features, x):
    return padding_in(Network(mlp(2), lambda m, x: m(features(x))), x, torch.ones(2))


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize(
    "features", [torch.square, torch.abs, torch.cos, lambda x: x.sign() * x.abs().log1p()]
)
def test_nor_is_a_point_without_a_slope(features, scale):
    x = scale * torch.randn(100, 2) * (torch.rand(100, 2) < 0.6)
    assert padding_under(features, x) is None


def test_nor_is_a_steep_slope():
    x = 1e4 * (1 + torch.rand(100, 2)) * (torch.rand(100, 2) < 0.6)
    assert padding_under(lambda x: (30 * x).sin(), x) is None


def test_a_flag_for_a_missing_value_is_found_in_late_rows_too():
    x = torch.rand(1000, 2)
    x[700:, 1] = -1
    assert padding_under(lambda x: x + (x == -1), x) == (1, -1)


def two_heads(second):
    def both(model, x):
        features = model.trunk(x).tanh()
        return torch.cat([model.a(features), second(model, features, x)], 1)

    return Custom(both, trunk=nn.Linear(2, 5), a=nn.Linear(5, 1), b=nn.Linear(5, 1))


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
@pytest.mark.parametrize("params", ["last_layer", ["last_layer"]])
def test_a_head_that_last_layer_leaves_out_is_named(params):
    x, options = torch.randn(40, 2), GAUSSIAN | {"steps": 100}
    model = two_heads(lambda m, features, x: m.b(features))
    with pytest.warns(UserWarning, match="takes b.weight, b.bias, but .* from a.weight"):
        fit(model, (x, x), params=params, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "params=")
        fit(model, (x, x), params=["a", "b"], **options)
        fit(two_heads(lambda m, features, x: x[:, 1:]), (x, x), params="last_layer", **options)
