"""A classifier's sharpness: what it gains, when it is left at 1, and that it is stored."""

import copy
import re
import warnings
from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from ngld_nb import Posterior, fit
from ngld_nb.posterior.calibrating import Votes, modest_sharpness, sharpness_left_out
from ngld_nb.posterior.records import spread_of
from ngld_nb.posterior.sharpness import left_out, sharpness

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
    post = fit(lambda: nn.Linear(3, 3), (x, y), **SHORT)
    assert post.sharpness == 1
    assert post.calibrate(x, torch.distributions.Categorical(logits=x).sample()) == 1


def test_a_chain_that_strays_from_its_rows_is_still_sharpened():
    """Each row counts half. Its log-odds without it are broad, as in a flexible network."""
    odds = 6 + 3 * torch.randn(500, 1) + 6 * torch.randn(500, 4000)
    kept = odds.gather(1, torch.multinomial(odds.sigmoid().sqrt(), 150, replacement=True)).T
    log_probs = torch.stack([torch.zeros_like(kept), kept], -1).double().log_softmax(-1)
    votes = Votes(log_probs, torch.ones(500, dtype=torch.long))
    assert sharpness_left_out(votes, 500) > 1.3 * max(sharpness(left_out(*votes), votes.labels), 1)


def modes(chains, samples, apart):
    """Chains that have seen the labels, which follow the square of their unseen mixture."""
    odds = apart * torch.randn(chains, 1000, 1) + torch.randn(1000, 1)
    odds = odds + torch.randn(chains, 1000, 1000)
    labels = torch.bernoulli((2 * odds.sigmoid().mean((0, 2)).logit()).sigmoid()).long()
    likelihoods = (odds * (2 * labels[:, None] - 1)).sigmoid().flatten(0, 1)
    kept = odds.flatten(0, 1).gather(1, likelihoods.multinomial(samples, replacement=True))
    kept = kept.view(chains, 1000, samples).mT.flatten(0, 1)
    log_probs = torch.stack([torch.zeros_like(kept), kept], -1).double().log_softmax(-1)
    return Votes(log_probs, labels), [chain for chain in range(chains) for _ in range(samples)]


@pytest.mark.parametrize("apart", [0.0, 1.5], ids=["mixed", "in their own modes"])
def test_leaving_rows_out_finds_the_sharpness_whether_or_not_the_chains_have_mixed(apart):
    votes, chains = modes(chains=3, samples=50, apart=apart)
    assert sharpness_left_out(votes, 1000, chains) == pytest.approx(2, abs=0.4)
    if apart:
        assert sharpness_left_out(votes, 1000) < 1.3


def test_chains_of_a_few_samples_pool_their_weights():
    votes, chains = modes(chains=30, samples=3, apart=1.5)
    assert sharpness_left_out(votes, 1000, chains) == pytest.approx(sharpness_left_out(votes, 1000))


def test_the_samples_that_judge_a_run_come_from_all_along_each_chain():
    samples = fitted(samples=100, steps=2000, chains=4)._samples
    numbers = {id(sample): number for number, sample in enumerate(samples.held)}
    chosen = spread_of(samples, len(samples) // 4)
    for chain in range(4):
        own = [numbers[id(sample)] for sample in chosen if sample["chain"] == chain]
        assert len(own) == len(chosen) // 4 and max(own) - min(own) > 0.9 * len(samples)


def trained():
    return copy.deepcopy(fitted(method="ensemble", chains=1).model)


def frozen_first_layer():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def resampled():
    sampler = WeightedRandomSampler(torch.ones(150), 150)
    return DataLoader(TensorDataset(*TRAIN), 50, sampler=sampler)


@pytest.mark.parametrize(
    "call",
    [
        lambda: (trained(), TRAIN, {}),
        lambda: (trained(), TRAIN, {"method": "dropout"}),
        lambda: (frozen_first_layer, TRAIN, {}),
        lambda: (new_head(150), TRAIN, {}),
        lambda: (mlp, resampled(), {}),
        lambda: (mlp, TRAIN, {"temperature": 0.5}),
        lambda: (mlp, (TRAIN[0], torch.eye(10)[TRAIN[1]]), {"likelihood": "bernoulli"}),
    ],
    ids=[
        "trained",
        "trained on its tenth",
        "frozen",
        "many rows",
        "resampled",
        "cold",
        "several labels",
    ],
)
def test_rows_that_cannot_be_left_out_are_not(call):
    model, data, options = call()
    with warnings.catch_warnings(record=True, action="always") as heard:
        assert fit(model, data, calibrate=True, **SHORT | options).sharpness == 1
    assert re.search("calibrate=True did nothing.*validation=", str(heard[-1].message))


def new_head(features):
    backbone = nn.Sequential(nn.Linear(64, features), nn.Tanh()).requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(features, 10))


@pytest.mark.parametrize("make", [mlp, lambda: new_head(200)], ids=["whole", "a new head"])
def test_a_model_that_has_not_learnt_these_rows_is_calibrated_however_it_is_passed(make):
    post = fit(make(), TRAIN, **SHORT)
    assert nll(post.predict(TEST[0]).probs) < 0.9 * nll(mixture(post))


def test_a_new_head_on_few_features_that_have_memorised_many_rows_is_not_made_surer():
    x, y = TRAIN
    y = y.where(torch.rand(150) > 0.3, torch.randint(10, [150]))
    model = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 30), nn.ReLU())
    model.append(nn.Linear(30, 10))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    model[-1].reset_parameters()
    with warnings.catch_warnings(action="ignore"):
        post = fit(model, (x, y), params="last_layer", **SHORT)
    assert post.predict(x).report(y)["accuracy"] > 0.98 and post.sharpness == 1


@pytest.mark.parametrize("seed", range(4))
def test_laplace_is_calibrated_even_if_its_few_held_out_rows_have_no_mistake(seed):
    train = pixels[:400].float() / 8 - 1, digits[:400]
    post = fit(mlp, train, method="laplace", seed=seed, progress=False)
    assert nll(post.predict(TEST[0]).probs) < nll(mixture(post)) / 2


def test_without_a_mistake_the_confidence_is_raised_to_90_percent_at_most():
    unsure, sure = (torch.tensor([[p, 1 - p]]).log() for p in (0.7, 0.95))
    assert 0.88 < (modest_sharpness(unsure) * unsure).softmax(1)[0, 0] <= 0.9
    assert modest_sharpness(sure) == 1


def clusters(classes, each, apart):
    centres = apart * torch.randn(classes, 120)
    labels = torch.arange(classes).repeat(each + 20)
    x = centres[labels] + torch.randn(len(labels), 120)
    count = classes * each
    return (x[:count], labels[:count]), (x[count:], labels[count:])


@pytest.mark.parametrize(("classes", "each"), [(30, 4), (5, 3)], ids=["many classes", "15 rows"])
def test_a_chain_that_is_never_wrong_is_not_left_unsure(classes, each):
    train, (x, y) = clusters(classes, each, apart=1.2)
    post = fit(lambda: nn.Linear(120, classes), train, **SHORT)
    scores = post.predict(x).report(y)
    plain = nn.functional.nll_loss(mixture(post, x).log(), y)
    assert scores["accuracy"] > 0.99 and scores["nll"] < plain / 2


def test_honest_probabilities_are_seldom_sharpened():
    """Samples that all agree have not seen the labels."""
    logits = 2 * torch.randn(300, 1, 40, 3, dtype=torch.float64)
    labels = torch.distributions.Categorical(logits=logits[:, 0]).sample()
    found = [
        sharpness_left_out(Votes(each.log_softmax(-1), y), 40)
        for each, y in zip(logits, labels, strict=True)
    ]
    assert sum(power > 1 for power in found) < 30


def test_a_trained_model_whose_samples_are_far_too_unsure_is_warned_of():
    with pytest.warns(UserWarning, match="far too unsure.*validation="):
        fit(trained(), (TRAIN[0][:40], TRAIN[1][:40]), params="last_layer", **SHORT)


def test_copied_rows_do_not_vouch_for_each_other():
    x, y = TRAIN
    y = y.where(torch.rand(150) > 0.2, torch.randint(10, [150]))
    assert fit(mlp, (x.repeat(2, 1), y.repeat(2)), **SHORT).sharpness == 1


def test_held_out_rows_calibrate_other_methods_too():
    post = fit(mlp, TRAIN, method="laplace", validation=HELD_OUT, **SHORT)
    assert nll(post.predict(TEST[0]).probs) < best_nll(post) + 0.02 < nll(mixture(post))


def scaled(layer, factor, data, **options):
    """A fit that keeps `layer`, whose logits are `factor` times its inputs."""
    layer.weight.data = factor * torch.eye(len(layer.weight)).reshape(layer.weight.shape)
    kept = {"method": "laplace", "steps": 0, "samples": 5, "progress": False}
    return fit(layer, data, **{"validation": data} | kept | options)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_model_that_is_too_sure_of_its_pixels_is_flattened(likelihood):
    """Its logits are twice the true ones, but for the left column, which is always class 0."""
    x = torch.randn(128, 2, 16, 16)
    x[..., 0] = torch.tensor([0.5, -0.5])[:, None]
    if likelihood == "categorical":
        y = torch.distributions.Categorical(logits=x.movedim(1, -1)).sample()
        y[..., 0], y[:, :4] = 0, -100
    else:
        y = torch.bernoulli(x.sigmoid())
        y[..., 0] = torch.tensor([1.0, 0.0])[:, None]
    post = scaled(nn.Conv2d(2, 2, 1, bias=False), 2, (x, y), likelihood=likelihood)
    from_some = post.sharpness
    assert post.calibrate(x, y) == pytest.approx(0.55, abs=0.05)
    assert from_some == pytest.approx(post.sharpness, rel=0.15)


def test_held_out_rows_that_are_sorted_by_class_are_read_from_end_to_end():
    x = 2 * torch.randn(20_000, 1) - 2
    y = torch.bernoulli(x.sigmoid())
    ordered = y[:, 0].argsort()
    loader = DataLoader(TensorDataset(x[ordered], y[ordered]), 256)
    options = {"likelihood": "bernoulli", "validation": loader}
    post = scaled(nn.Linear(1, 1, bias=False), 2, (x, y), **options)
    assert post.sharpness == pytest.approx(0.5, rel=0.15)


def test_conformal_sets_keep_the_sharpness_that_they_were_made_with(monkeypatch):
    post = fitted()
    sets = post.conformal(*HELD_OUT)
    before = sets(TEST[0])
    monkeypatch.setattr(post, "sharpness", 1)
    assert sets(TEST[0]).equal(before)


def test_calibrating_later_starts_from_the_plain_mixture_and_is_stored(tmp_path):
    post = fit(mlp, TRAIN, folder=tmp_path / "run", **SHORT)
    assert Posterior.load(tmp_path / "run", mlp()).sharpness == post.sharpness > 1
    post.sharpness = 1
    assert Posterior.load(tmp_path / "run", mlp()).sharpness > 1
    post.sharpness = 3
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


def with_logits(factor):
    """A posterior whose logits are its inputs, times `factor`."""
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = factor * torch.eye(4)
    post = Posterior(layer)
    post.collect()
    return post


@pytest.mark.parametrize("factor", [0.3, 10.0])
def test_diagnose_tells_of_a_classifier_that_is_too_sure_or_unsure(factor):
    logits = 3 * torch.randn(600, 4)
    y = torch.distributions.Categorical(logits=logits).sample()
    post = with_logits(factor)
    assert ".calibrate" in post.diagnose(logits, 128, y=y).advice
    assert ".calibrate" not in post.diagnose(logits).advice
    assert ".calibrate" not in with_logits(1).diagnose(logits, y=y).advice
    post.sharpness = 1 / factor
    assert ".calibrate" not in post.diagnose(logits, y=y).advice


def test_calibrate_warns_of_a_label_that_has_no_probability():
    logits, y = torch.randn(50, 4), torch.randint(4, (50,))
    logits[0, y[0]] = -1e9
    with pytest.warns(UserWarning, match="no probability at all"):
        with_logits(1).calibrate(logits, y)
