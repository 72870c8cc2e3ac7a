"""A classifier's sharpness: what it gains, when it is left at 1, and that it is stored."""

from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from ngld_nb import Posterior, fit
from ngld_nb.posterior import calibrating

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(1))
TRAIN, HELD_OUT, TEST = (
    (pixels[rows].float() / 8 - 1, digits[rows]) for rows in order.split([150, 300, 1347])
)
SHORT = {"steps": 600, "chains": 2, "samples": 30, "standardise": False, "progress": False}


def mlp():
    return nn.Sequential(nn.Linear(64, 30), nn.ReLU(), nn.Linear(30, 10))


@cache
def fitted(**options):
    return fit(mlp, TRAIN, **SHORT | options)


def mixture(post, x=TEST[0]):
    return post.draws(x).flatten(0, 1).softmax(-1).mean(0)


def nll(probs, power=1.0):
    return float(nn.functional.cross_entropy(power * probs.log(), TEST[1]))


def best_nll(post):
    """What any sharpness could reach, had it seen the test labels."""
    plain = mixture(post)
    return min(nll(plain, power) for power in torch.logspace(-0.6, 0.6, 50))


@pytest.mark.parametrize("options", [{}, {"batch_size": 25}, {"validation": HELD_OUT}], ids=list)
def test_the_default_gains_most_of_what_sharpening_can(options):
    post = fitted(**options)
    plain, found, best = nll(mixture(post)), nll(post.predict(TEST[0]).probs), best_nll(post)
    assert best < 0.8 * plain and found - best < 0.2 * (plain - best)
    assert f"with sharpness {post.sharpness:.2f}" in repr(post)


def test_only_the_probabilities_change():
    sharp, plain = (post.predict(TEST[0]) for post in (fitted(), fitted(calibrate=False)))
    torch.testing.assert_close(plain.probs, mixture(fitted()))
    torch.testing.assert_close(sharp.probs, (fitted().sharpness * plain.probs.log()).softmax(1))
    assert sharp.entropy.equal(plain.entropy)
    assert sharp.mutual_information.equal(plain.mutual_information)


@pytest.mark.parametrize("stated", [{"prior": 1.0}, {"temperature": 0.9}], ids=list)
def test_a_stated_target_keeps_its_plain_mixture_unless_asked(stated):
    assert fitted(validation=HELD_OUT, **stated).sharpness == 1
    assert fitted(validation=HELD_OUT, calibrate=True, **stated).sharpness > 1.3


def test_a_model_that_is_right_is_left_alone():
    x = torch.randn(300, 3)
    y = torch.distributions.Categorical(logits=x).sample()
    assert fit(lambda: nn.Linear(3, 3), (x, y), **SHORT).sharpness == 1


def frozen_first_layer():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def resampled():
    sampler = WeightedRandomSampler(torch.ones(150), 150)
    return DataLoader(TensorDataset(*TRAIN), 50, sampler=sampler)


@pytest.mark.filterwarnings("ignore:The DataLoader's sampler repeats")
@pytest.mark.parametrize(
    "call",
    [
        lambda: (mlp(), TRAIN, {}),
        lambda: (frozen_first_layer, TRAIN, {}),
        lambda: (mlp, resampled(), {}),
        lambda: (mlp, TRAIN, {"temperature": 0.5}),
        lambda: (mlp, (TRAIN[0], torch.eye(10)[TRAIN[1]]), {"likelihood": "bernoulli"}),
    ],
    ids=["trained", "frozen", "resampled", "cold", "several labels"],
)
def test_rows_that_cannot_be_left_out_are_not(call):
    model, data, options = call()
    with pytest.warns(UserWarning, match="calibrate=True did nothing.*validation="):
        assert fit(model, data, calibrate=True, **SHORT | options).sharpness == 1


def test_copied_rows_do_not_vouch_for_each_other():
    x, y = TRAIN
    y = y.where(torch.rand(150) > 0.2, torch.randint(10, [150]))
    assert fit(mlp, (x.repeat(2, 1), y.repeat(2)), **SHORT).sharpness == 1


def test_held_out_rows_calibrate_other_methods_too():
    post = fit(mlp, TRAIN, method="laplace", validation=HELD_OUT, **SHORT)
    assert nll(post.predict(TEST[0]).probs) < best_nll(post) + 0.02 < nll(mixture(post))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_model_that_is_too_sure_of_its_pixels_is_flattened(likelihood, monkeypatch):
    """Its logits are twice the true ones. Some labels are ignored, and most are passed over."""
    monkeypatch.setattr(calibrating, "MOST_LABELS", 3000)
    x = torch.randn(100, 3, 10, 10)
    y = torch.bernoulli(x.sigmoid())
    if likelihood == "categorical":
        y = torch.distributions.Categorical(logits=x.movedim(1, -1)).sample()
        y[:, :3] = -100
    model = nn.Conv2d(3, 3, 1, bias=False)
    model.weight.data = 2 * torch.eye(3)[..., None, None]
    options = {"likelihood": likelihood, "method": "laplace", "steps": 0, "samples": 5}
    post = fit(model, (x, y), validation=(x, y), progress=False, **options)
    assert post.sharpness == pytest.approx(0.5, rel=0.15)
    assert post.calibrate(x, y) == pytest.approx(0.5, rel=0.1)


def test_calibrating_later_starts_from_the_plain_mixture_and_is_stored(tmp_path):
    post = fit(mlp, TRAIN, folder=tmp_path / "run", **SHORT)
    assert Posterior.load(tmp_path / "run", mlp()).sharpness == post.sharpness > 1
    power = post.calibrate(DataLoader(TensorDataset(*HELD_OUT), 64))
    assert power == pytest.approx(fitted(validation=HELD_OUT).sharpness, rel=1e-3)
    post.save(tmp_path / "post.pt")
    for path in ("run", "post.pt"):
        again = Posterior.load(tmp_path / path, mlp())
        assert again.predict(TEST[0]).probs.equal(post.predict(TEST[0]).probs)


@pytest.mark.parametrize(("first", "second"), [(False, None), (None, False)])
def test_another_choice_does_not_resume_a_run(first, second, tmp_path):
    short = SHORT | {"steps": 200, "folder": tmp_path}
    fit(mlp, TRAIN, calibrate=first, **short)
    with pytest.raises(ValueError, match=f"calibrate={first} and not {second}"):
        fit(mlp, TRAIN, calibrate=second, **short)


def test_bad_requests_change_nothing():
    post, before = fitted(), fitted().sharpness
    numbers = Posterior(nn.Linear(64, 1), "gaussian", noise_std=1.0)
    numbers.collect()
    for request, message in [
        (lambda: fit(mlp, TRAIN, calibrate=HELD_OUT), "Pass held-out rows as validation="),
        (lambda: fit(mlp, TRAIN, calibrate="False"), "must be True or False"),
        (lambda: post.calibrate(HELD_OUT[0]), "Pass them as y"),
        (lambda: post.calibrate(HELD_OUT[0], TRAIN[1]), "300 rows but labels has 150"),
        (lambda: post.calibrate(HELD_OUT[0], torch.full([300], -100)), "nothing to calibrate"),
        (lambda: setattr(post, "sharpness", 0), "sharpness must be a finite number above 0"),
        (lambda: numbers.calibrate(*HELD_OUT), "is for classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            request()
    assert post.sharpness == before
