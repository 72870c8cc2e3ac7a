"""Images are given to a model with their channels last, where that changes only the speed."""

import pytest
import torch
from torch import nn

from ngld_nb.posterior import fit
from ngld_nb.target import layout
from ngld_nb.target.network import Network

QUICK = {"steps": 100, "chains": 1, "samples": 5, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the runs are too short to learn


class Net(nn.Module):
    """It notes in `seen` whether its features are by pixel, and then calls `flatten`."""

    def __init__(self, seen, flatten=lambda x, training: x.flatten(1), norm=nn.Identity):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 16, 3), norm(), nn.Tanh(), nn.AvgPool2d(2))
        self.head = nn.Linear(64, 2)
        self.note, self.flatten = seen.append, flatten

    def forward(self, x):
        features = self.body(x)
        self.note(not features.is_contiguous())
        return self.head(self.flatten(features, self.training))


class BackwardView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        (x,) = ctx.saved_tensors
        return slope * torch.ones_like(x.view(-1)).view(x.shape)


def images(rows=40):
    x = torch.randn(rows, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    return x, (x.mean((1, 2, 3)) > 0).long()


def in_plain_layout(monkeypatch, job):
    with monkeypatch.context() as patch:
        patch.setattr(layout, "may_gain", lambda network, inputs: False)
        return job()


@pytest.mark.parametrize("method", ["langevin", "swag", "laplace"])
def test_a_fit_and_its_predictions_run_by_pixel(method, monkeypatch):
    seen, (x, y) = [], images()
    post = fit(lambda: Net(seen), (x, y), method=method, **QUICK)
    assert sum(seen) > 0.8 * len(seen)
    seen.clear()
    probs = post.predict(x).probs
    assert all(seen[-len(post) :])
    plain = in_plain_layout(monkeypatch, lambda: post.predict(x).probs)
    assert not any(seen[-len(post) :])
    torch.testing.assert_close(probs, plain)
    assert x.stride() == images()[0].stride()
    assert all(w.is_contiguous() for w in post.model.parameters())


@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.BatchNorm2d(16)])
def test_training_ends_at_the_same_function(norm, monkeypatch):
    seen, (x, y) = [], images()

    def trained():
        options = QUICK | {"method": "ensemble", "prior": 1}
        return fit(lambda: Net(seen, norm=norm), (x, y), **options).predict(x).probs

    probs = trained()
    assert sum(seen) >= QUICK["steps"]
    torch.testing.assert_close(probs, in_plain_layout(monkeypatch, trained), atol=1e-3, rtol=0)


def zeroed_through_a_view(x, training):
    x = x.clone()
    x.view(len(x), -1)[:, :32] = 0
    return x.flatten(1)


def raw_memory(x, training):
    return x.as_strided((len(x), 64), (64, 1))


FLATTENS = {  # and whether the model is then fitted by pixel
    "view": (lambda x, training: x.view(len(x), -1), True),
    "view_as": (lambda x, training: x.view_as(x.flatten(1)), True),
    "view in training": (
        lambda x, training: x.view(len(x), -1) if training else x.flatten(1),
        True,
    ),
    "view in the backward pass": (lambda x, training: BackwardView.apply(x).flatten(1), False),
    "a write through a view": (zeroed_through_a_view, False),
    "raw memory": (raw_memory, False),
}


@pytest.mark.parametrize(("flatten", "by_pixel"), FLATTENS.values(), ids=FLATTENS)
def test_any_way_to_flatten_gives_the_same_fit(flatten, by_pixel, monkeypatch):
    seen, (x, y) = [], images()

    def fitted():
        return fit(lambda: Net(seen, flatten), (x, y), method="swag", **QUICK)

    post = fitted()
    assert (sum(seen) > len(seen) / 2) == by_pixel
    plain = in_plain_layout(monkeypatch, lambda: fitted().predict(x).probs)
    torch.testing.assert_close(post.predict(x).probs, plain, atol=1e-3, rtol=0)


def test_a_head_of_zeros_does_not_hide_a_model_that_minds():
    model = Net([], raw_memory)
    nn.init.zeros_(model.head.weight)
    network = Network(model)
    assert layout.network_for_images(network, images()[0]) is network


def test_a_sampler_never_tries_training_mode():
    def noting_the_mode(x, training):
        modes.add(training)
        return x.flatten(1)

    modes = set()
    fit(lambda: Net([], noting_the_mode), images(), **QUICK)
    assert modes == {False}


def test_a_view_that_is_wrong_in_any_layout_still_fails():
    with layout.AnyView(), pytest.raises(RuntimeError, match="invalid for input of size"):
        torch.zeros(2, 3).view(4)
