"""Compiled convolutions change a model's speed, and nothing else."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ngld_nb import fit
from ngld_nb.compiled import convnets, deferring, pooling
from ngld_nb.compiled.deferring import FEW_PRODUCTS, Fusing
from ngld_nb.compiled.pooling import pooled_convolution
from ngld_nb.posterior import together
from ngld_nb.posterior.records import threads

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the runs are too short to learn
QUICK = {"steps": 100, "chains": 1, "samples": 20, "batch_size": 32, "progress": False}


@pytest.fixture(autouse=True)
def _however_slight(monkeypatch):
    monkeypatch.setattr(deferring, "FEW_PRODUCTS", 0)
    with threads(1):
        yield


@pytest.fixture
def calls(monkeypatch):
    """One entry for each run of the kernels."""
    made = []

    def noted(*arguments):
        made.append(torch.is_grad_enabled())
        return pooled_convolution(*arguments)

    monkeypatch.setattr(pooling, "pooled_convolution", noted)
    return made


def by_torch(x, w, bias, border):
    return F.max_pool2d(F.conv2d(x, w, bias, padding=border), 2)


def with_gradients(function, *leaves):
    y = function(*leaves)
    slopes = torch.arange(y.numel()).remainder(7).view(y.shape) - 3.0
    return y, *torch.autograd.grad(y, leaves, slopes, materialize_grads=True)


def sizes(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 40), sizes(1, 8), sizes(1, 5), sizes(1, 6), sizes(0, 3), st.booleans())
def test_any_sizes_give_torch_s_numbers_even_in_ties(images, channels, patch, more, border, last):
    """Small whole numbers add up exactly, and often tie."""
    pixels = [k + extra for k, extra in zip(patch, more, strict=True)]
    shapes = [images, channels[1], *pixels], [*channels, *patch], channels[:1]
    x, w, bias = (torch.randint(-2, 3, shape).float() for shape in shapes)
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    leaves = [leaf.requires_grad_() for leaf in (x, w, bias)]
    found, expected = (
        with_gradients(partial(f, border=border), *leaves) for f in (pooled_convolution, by_torch)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("place", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_nan_is_not_pooled_away_and_keeps_to_its_image(place):
    x = torch.randn(3, 1, 2, 2)
    x[1, 0][place] = torch.nan
    y = pooled_convolution(x, torch.ones(1, 1, 1, 1), None, (0, 0))
    assert y.flatten().isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("count", "rows", "fuses"), [(1, 64, True), (2, 64, False), (2, 256, True), (3, 512, False)]
)
def test_more_threads_leave_more_to_torch(count, rows, fuses, monkeypatch):
    monkeypatch.setattr(deferring, "FEW_PRODUCTS", FEW_PRODUCTS)
    with threads(count), Fusing() as watcher:
        pool(F.conv2d(torch.randn(rows, 1, 28, 28), torch.randn(8, 1, 5, 5)))
    assert watcher.has_paid() == fuses


def pool(z):
    return F.max_pool2d(z, 2)


def relu_for_its_effect(x, w):
    z = F.conv2d(x, w)
    F.relu(z, inplace=True)
    return pool(z)


def changed_in_place(x, w):
    z = F.conv2d(x, w)
    z *= -1
    return pool(z)


def changed_through_idle_dropout(x, w):
    z = F.conv2d(x, w)
    F.dropout(z, training=False).neg_()
    return pool(z)


def with_a_skip(x, w):
    z = F.conv2d(x, w).relu()
    return pool(z) + torch.cat([z, z]).mean()


def with_an_earlier_skip(x, w):
    z = F.conv2d(x, w)
    return pool(z.relu()) + z.mean()


def measured_without_autograd(x, w):
    z = F.conv2d(x, w)
    with torch.no_grad():
        size = z.std()
    return pool(z) / size


def convolved_without_autograd(x, w):
    with torch.no_grad():
        z = F.conv2d(x, w)
    return pool(z) + w.sum()


def in_mixed_precision(x, w):
    with torch.autocast("cpu"):
        z = F.conv2d(x, w)
    return pool(z).float()


def activated(activation):
    return lambda x, w: pool(activation(F.conv2d(x, w)))


def convolved(**options):
    return lambda x, w: pool(F.conv2d(x, w, **options))


def pooled(*arguments, **options):
    return lambda x, w: F.max_pool2d(F.conv2d(x, w), *arguments, **options)


FUSED = {
    "ReLU": activated(nn.ReLU()),
    "ReLU in place": activated(nn.ReLU(inplace=True)),
    "ReLU for its effect": relu_for_its_effect,
    "leaky ReLU": activated(nn.LeakyReLU(0.2)),
    "ELU": activated(nn.ELU()),
    "tanh": activated(nn.Tanh()),
    "sigmoid": activated(nn.Sigmoid()),
    "idle dropout": activated(nn.Dropout2d().eval()),
    "padding": convolved(padding=[2]),
    "same": convolved(padding="same"),
    "valid": convolved(padding="valid"),
    "pairs": pooled((2, 2), [2, 2]),
    "keywords": lambda x, w: pooled(kernel_size=2)(x, w).view(len(x), -1),
}
OTHERS = {
    "GELU": activated(nn.GELU()),
    "a falling leak": activated(nn.LeakyReLU(-0.5)),
    "a falling ELU": activated(nn.ELU(-1.0)),
    "stride": convolved(stride=2),
    "dilation": convolved(dilation=2),
    "groups": lambda x, w: convolved(groups=2)(x, w[:, :1]),
    "lopsided": lambda x, w: convolved(padding="same")(x, w[..., :2]),
    "doubles": lambda x, w: convolved()(x.double(), w.double()).float(),
    "one image": lambda x, w: convolved()(x[0], w),
    "few images": lambda x, w: convolved()(x[:8], w),
    "a larger window": pooled(3),
    "overlapping windows": pooled(2, 1),
    "padded windows": pooled(2, padding=1),
    "ceil mode": pooled(2, ceil_mode=True),
    "indices": lambda x, w: pooled(2, return_indices=True)(x, w)[0],
    "a change in place": changed_in_place,
    "a change through idle dropout": changed_through_idle_dropout,
    "a skip": with_a_skip,
    "an earlier skip": with_an_earlier_skip,
    "measured without autograd": measured_without_autograd,
    "convolved without autograd": convolved_without_autograd,
    "mixed precision": in_mixed_precision,
}


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_the_watcher_changes_no_output_and_no_gradient(name):
    block, watcher = (FUSED | OTHERS)[name], Fusing()

    def watched(x, w):
        with watcher:
            return block(x, w)

    x, w = torch.randint(-2, 3, (31, 2, 9, 9)) / 2, torch.randint(-2, 3, (4, 2, 3, 3)) / 2
    leaves = x.requires_grad_(), w.requires_grad_()
    found, expected = with_gradients(watched, *leaves), with_gradients(block, *leaves)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    assert watcher.has_paid() == (name in FUSED)


def test_dropout_in_training_is_not_put_off():
    x, w = torch.randn(32, 1, 6, 6), torch.randn(2, 1, 3, 3)
    with Fusing() as watcher:
        activated(nn.Dropout())(x, w)
    assert not watcher.has_paid()


def test_an_activation_that_a_hook_keeps_has_its_values():
    kept, x, layer = [], torch.randn(32, 1, 6, 6), nn.Conv2d(1, 2, 3)
    layer.register_forward_hook(lambda _, __, output: kept.append(output))
    with Fusing():
        pool(layer(x))
    layer(x)
    torch.testing.assert_close(*kept)


class Net(nn.Module):
    def __init__(self, block=lambda conv, x: pool(F.relu(conv(x)))):
        super().__init__()
        self.conv, self.head, self.block = nn.Conv2d(1, 4, 3), nn.Linear(16, 2), block

    def forward(self, x):
        return self.head(self.block(self.conv, x).view(len(x), -1))


def images():
    x = torch.randn(64, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    return x, (x.mean((1, 2, 3)) > 0).long()


def uncompiled(monkeypatch, job):
    with monkeypatch.context() as patch:
        patch.setattr(convnets, "may_fuse", lambda network, inputs: False)
        return job()


@pytest.mark.parametrize("method", ["langevin", "hmc", "swag", "laplace"])
def test_a_fit_runs_on_the_kernels_and_predicts_as_torch_does(method, calls, monkeypatch):
    x, y = images()
    post = fit(Net, (x, y), method=method, validation=(x, y), **QUICK | {"steps": 300})
    assert sum(calls) >= 50
    in_one_pass = post.predict(x).probs
    monkeypatch.setattr(together, "MOST_FOR_ONE", 0)  # as for a model of a useful size
    calls.clear()
    probs = post.predict(x).probs
    assert (len(calls) >= len(post)) == (method != "laplace")
    expected = uncompiled(monkeypatch, lambda: post.predict(x).probs)
    torch.testing.assert_close(probs, expected)
    torch.testing.assert_close(in_one_pass, expected)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return pool(z)

    @staticmethod
    def backward(ctx, slope):
        return F.interpolate(slope, scale_factor=2)


def with_its_own_slope(conv, x):
    with torch.enable_grad():
        x = x.requires_grad_()
        y = pool(conv(x))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y + slope.square().mean((1, 2, 3), keepdim=True)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return (16 * z).round() / 16

    @staticmethod
    def backward(ctx, slope):
        return slope


def in_training(function):
    return lambda conv, x: pool(function(conv(x)) if conv.training else conv(x))


def shifted_in_place(conv, x):
    y = pool(conv(x).relu())
    return y.add_(0.1) if conv.training else y


BLOCKS = {  # and whether the model is then fitted on the kernels
    "plain": (lambda conv, x: pool(F.relu(conv(x))), True),
    "checkpointed": (
        lambda conv, x: checkpoint(lambda x: pool(conv(x).relu()), x, use_reentrant=False),
        False,
    ),
    "a function of its own": (lambda conv, x: Doubled.apply(conv(x)), False),
    "a second derivative": (with_its_own_slope, False),
    "a function of its own in training": (in_training(Rounded.apply), False),
    "checkpointed in training": (
        in_training(partial(checkpoint, torch.tanh, use_reentrant=False)),
        False,
    ),
    "changed in place in training": (shifted_in_place, True),
}


@pytest.mark.parametrize(("block", "compiles"), BLOCKS.values(), ids=BLOCKS)
def test_training_ends_at_the_same_function(block, compiles, calls, monkeypatch):
    x, y = images()

    def trained():
        options = QUICK | {"method": "ensemble", "prior": 1, "validation": (x, y)}
        return fit(lambda: Net(block), (x, y), **options).predict(x).probs

    probs = trained()
    assert (len(calls) >= QUICK["steps"]) == compiles
    torch.testing.assert_close(probs, uncompiled(monkeypatch, trained), atol=1e-3, rtol=0)


def test_dropout_after_the_pooling_trains_on_the_kernels(calls):
    def block(conv, x):
        return F.dropout(pool(conv(x).relu()), training=conv.training, inplace=True)

    fit(lambda: Net(block), images(), method="ensemble", prior=1, validation=images(), **QUICK)
    assert sum(calls) >= QUICK["steps"]


def test_a_head_on_a_frozen_network_predicts_without_a_trial_of_the_kernels(calls):
    x, y = images()
    post = fit(Net, (x, y), params="last_layer", **QUICK | {"steps": 300})
    calls.clear()
    assert len(post) == 20 and len(post.predict(x).probs) == len(x) and not calls


def test_torch_takes_over_if_the_kernels_do_not_compile(calls, monkeypatch):
    monkeypatch.setattr(pooling, "compiles", lambda *_: False)
    x, y = images()
    assert fit(Net, (x, y), **QUICK).predict(x).probs.isfinite().all() and not calls
