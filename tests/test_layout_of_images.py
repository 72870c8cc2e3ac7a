"""Images are given to a model with their channels last, where that changes only the speed."""

import pytest
import torch
from torch import nn

from ngld_nb.posterior import fit
from ngld_nb.target import layout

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
    x, y = images()

    def trained():
        options = QUICK | {"method": "ensemble", "prior": 1}
        return fit(lambda: Net([], norm=norm), (x, y), **options).predict(x).probs

    torch.testing.assert_close(trained(), in_plain_layout(monkeypatch, trained), atol=1e-3, rtol=0)


MINDS = {
    "view": lambda x, training: x.view(len(x), -1),
    "view in training": lambda x, training: x.view(len(x), -1) if training else x.flatten(1),
    "view in the backward pass": lambda x, training: BackwardView.apply(x).flatten(1),
    "raw memory": lambda x, training: x.as_strided((len(x), 64), (64, 1)),
}


@pytest.mark.parametrize("flatten", MINDS.values(), ids=MINDS)
def test_a_model_that_minds_is_fitted_as_it_is(flatten, monkeypatch):
    x, y = images()

    def predicted():
        return fit(lambda: Net([], flatten), (x, y), method="swag", **QUICK).predict(x).probs

    torch.testing.assert_close(predicted(), in_plain_layout(monkeypatch, predicted))


def test_a_first_batch_of_one_image_decides_nothing():
    def by_channel(x, training):
        return x.view(len(x) * 16, 4).reshape(len(x), -1)  # by pixel, this works on one image

    x, y = images()
    post = fit(lambda: Net([], by_channel), (x, y), **QUICK)
    loader = torch.utils.data.DataLoader(x[:4], batch_sampler=[[0], [1, 2, 3]])
    torch.testing.assert_close(post.predict(loader).probs, post.predict(x[:4]).probs)
