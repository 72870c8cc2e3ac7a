"""A convolutional regression, on inputs of another size than it learnt from."""

import pytest
import torch
from helpers import quick
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OFFSETS, SCALES = torch.tensor([[100.0, -5.0], [10.0, 0.1]])[..., None, None]


def observed(*shape):
    """Images, and two channels of targets whose noise is a fifth of their scale."""
    x = torch.randn(shape[0], 1, *shape[1:])
    return x, OFFSETS + SCALES * (x + 0.2 * torch.randn(shape[0], 2, *shape[1:]))


@pytest.mark.parametrize(
    "likelihood, outputs", [("gaussian", 2), ("student", 2), ("heteroscedastic", 4)]
)
def test_each_channel_keeps_its_units_and_noise(likelihood, outputs):
    options = {"likelihood": likelihood, "steps": 1000 if outputs > 2 else 300}
    post = quick(lambda: nn.Conv2d(1, outputs, 1), observed(100, 3, 5), **options)
    for size in [(7, 6), (5, 3), (1, 20)]:
        x, y = observed(40, *size)
        found = post.predict(x)
        assert found.mean.shape == y.shape
        assert ((found.mean - OFFSETS) / SCALES - x).abs().max() < 0.15
        assert (found.std / SCALES).mean((0, 2, 3)).tolist() == pytest.approx([0.2] * 2, abs=0.06)
        assert 0.93 < found.report(y)["coverage"] < 0.99
        assert post.diagnose(x, y=y).gain > y[0].numel()


def test_masks_of_another_size_keep_the_form_of_the_labels():
    x, turned = torch.randn(30, 1, 3, 5), torch.randn(4, 1, 5, 3)
    post = quick(lambda: nn.Conv2d(1, 1, 1), (x, x[:, 0] > 0), likelihood="bernoulli")
    assert post.predict(turned).report(turned[:, 0] > 0)["accuracy"] > 0.9


def test_a_noise_that_differed_from_place_to_place_is_pointed_out():
    x = torch.randn(100, 1, 4)
    y = x + torch.tensor([0.1, 0.1, 0.1, 0.7]) * torch.randn_like(x)
    post = quick(lambda: nn.Conv1d(1, 1, 1), (x, y), likelihood="gaussian")
    assert post.predict(x).std[..., 0].mean() < 0.15
    with pytest.warns(UserWarning, match="differed from place to place"):
        found = post.predict(torch.randn(9, 1, 6))
    assert found.std.mean() == pytest.approx(0.36, abs=0.07)


def test_what_needs_one_size_says_so():
    small, large, options = observed(30, 3, 5), observed(30, 6, 7), {"likelihood": "gaussian"}
    with pytest.raises(ValueError, match="In validation: A row of y must have 30 targets"):
        quick(lambda: nn.Conv2d(1, 2, 1), small, validation=large, **options)
    post = quick(lambda: nn.Conv2d(1, 2, 1), small, **options)
    with pytest.raises(ValueError, match="Calibrate on inputs of this size"):
        post.conformal(*small, level=0.9)(large[0])
