"""What people do with a posterior: serve it, thin it, differentiate it and simulate from it."""

import copy
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from helpers import Custom, X, Y, draw, mlp, quick, two_inputs
from scipy.stats import linregress
from torch import nn
from torch.distributions import ExpTransform, Normal, TransformedDistribution
from torch.utils.data import TensorDataset

from ngld_nb import Batch, Posterior
from ngld_nb.posterior import outputs

RAW = (50 + 10 * X).double()
NUMBERS = 100 + 20 * X[:, 0].double() + draw(len(X), seed=1)
COUNTS = torch.poisson(X[:, 0].exp(), torch.Generator().manual_seed(2))


def doubled(outputs):
    return lambda: mlp(4, outputs).double()


def convolutional():
    layers = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(3, 2)).double()


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), mlp()).double()


CASES = {
    "classes": (doubled(2), Y, {}),
    "labels": (doubled(1), Y, {"likelihood": "bernoulli"}),
    "numbers": (doubled(1), NUMBERS, {"likelihood": "gaussian"}),
    "own noise": (doubled(2), NUMBERS, {"likelihood": "heteroscedastic"}),
    "counts": (doubled(1), COUNTS, {"likelihood": "poisson"}),
    "head": (doubled(2), Y, {"params": "last_layer"}),
    "laplace": (doubled(1), NUMBERS, {"likelihood": "gaussian", "method": "laplace"}),
    "convolution": (convolutional, Y, {}),
    "BatchNorm": (normed, Y, {}),
}


@cache
def fitted(case):
    make, y, options = CASES[case]
    with warnings.catch_warnings(action="ignore"):  # of such short runs
        return quick(make, (RAW, y), steps=150, **options)


def described(prediction):
    spread = prediction.std if hasattr(prediction, "std") else prediction.mutual_information
    return torch.cat([prediction.mean.flatten(), spread.flatten()])


def collected(model, count, **options):
    post = Posterior(model, **options)
    for index in range(count):
        for weight in model.parameters():
            nn.init.normal_(weight)
        post.collect(chain=index % 2)
    return post


# Threads


def test_threads_get_the_serial_answers_and_leave_the_samples_whole():
    model = normed()
    posts = [collected(nn.Sequential(model, nn.Linear(2, 2).double()), 6) for _ in range(2)]
    expected = [post.draws(RAW[:2]) for post in posts]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(lambda i: posts[i % 2].draws(RAW[:2]), range(40)))
    finally:
        sys.setswitchinterval(interval)
    found += [post.draws(RAW[:2]) for post in posts]
    assert all(draws.equal(expected[i % 2]) for i, draws in enumerate(found))
    assert model.training and all(weight.requires_grad for weight in model.parameters())


# All samples in one pass


@pytest.fixture
def passes(monkeypatch):
    """Whether each batch's samples ran together."""
    found, original = [], outputs.all_at_once

    def noted(*arguments):
        every = original(*arguments)
        found.append(every is not None)
        return every

    monkeypatch.setattr(outputs, "all_at_once", noted)
    return found


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_one_pass_gives_what_the_loop_does(case, rows, passes, monkeypatch):
    post, x = fitted(case), RAW[:rows]
    together = described(post.predict(x)), post.draws(x)
    assert passes == [True, True]
    monkeypatch.setattr(outputs, "all_at_once", lambda *_: None)
    torch.testing.assert_close(together, (described(post.predict(x)), post.draws(x)))


def test_a_hook_sees_every_samples_own_tensors():
    model, seen = mlp(), []
    post = collected(model, 20)
    model.register_forward_hook(lambda *call: seen.append(call[-1]))
    expected = post.draws(X[:1]).transpose(0, 1).flatten(0, 1)
    assert torch.stack(seen[-20:]).equal(expected)


def running_maximum(model, x):
    output = model.net(x)
    model.top = model.top.maximum(output.detach().max())
    return output


def appending(model, x):
    model.seen.append(model.net(x).detach())
    return model.net(x)


def recurrent(model, x):
    return model.net(model.gru(x[:, None])[0][:, 0])


@pytest.mark.parametrize("forward", [running_maximum, appending, recurrent])
def test_a_model_that_keeps_tensors_can_still_be_run_and_copied(forward):
    post = collected(Custom(forward, net=mlp(), gru=nn.GRU(4, 4), top=torch.zeros(()), seen=[]), 20)
    expected = post.draws(X[:1])
    assert copy.deepcopy(post).draws(X[:1]).equal(expected) and post.model(X).isfinite().all()


def test_predicting_does_not_make_other_warnings_repeat(passes):
    post = collected(mlp(), 20)
    post.predict(X[:1])
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            warnings.warn("mine", stacklevel=1)
            post.predict(X[:1])
    assert len(shown) == 1 and all(passes)


def test_few_weights_with_large_activations_take_turns(passes):
    def attending(model, x):
        return model.net((x[:, :, None] * x[:, None]).mean((1, 2))[:, None])

    post = collected(Custom(attending, net=nn.Linear(1, 2)), 20)
    post.predict(torch.ones(1, 10))
    post.predict(torch.ones(1, 200))
    assert passes == [True, False]


# Gradients


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_gradients_are_the_slopes_in_the_units_of_the_data(case, together, monkeypatch):
    post, x = fitted(case), RAW[:2].clone().requires_grad_()
    if not together:
        monkeypatch.setattr(outputs, "all_at_once", lambda *_: None)
    prediction = post.predict(x, differentiable=True)
    torch.testing.assert_close(described(prediction), described(post.predict(x.detach())))
    mix, way = 1 + torch.rand(len(described(prediction))).double(), torch.randn_like(x)
    (gradient,) = torch.autograd.grad(described(prediction) @ mix, x)
    ahead, behind = (described(post.predict(x.detach() + h * way)) @ mix for h in (1e-4, -1e-4))
    assert (gradient * way).sum().item() == pytest.approx(float(ahead - behind) / 2e-4, rel=1e-4)
    assert prediction.report(CASES[case][1][:2])["nll"] > 0
    assert all(weight.grad is None for weight in post.model.parameters())


@pytest.mark.parametrize("mask", [-torch.inf, -1e9])
def test_a_class_that_is_ruled_out_spoils_no_gradient(mask):
    def masked(model, x):
        return model.net(x).masked_fill(torch.tensor([True, False, False]), mask)

    post, x = collected(Custom(masked, net=mlp(4, 3).double()), 4), X[:1].double().requires_grad_()
    post.sharpness = 0.01
    assert post.predict(x.detach()).probs[0, 0] < 1e-300
    assert torch.autograd.gradcheck(lambda x: described(post.predict(x, differentiable=True)), x)


def test_a_mean_that_is_found_from_draws_has_its_gradient():
    def log_normal(output):
        return TransformedDistribution(Normal(output, 0.3), ExpTransform())

    post = collected(nn.Linear(4, 1).double(), 4, likelihood=log_normal)
    x = X[:1].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: post.predict(x, differentiable=True).mean, x)


@pytest.mark.parametrize("case", ["classes", "head", "laplace"])
def test_torch_func_takes_the_gradient_at_a_posteriors_first_use(case, tmp_path):
    fitted(case).save(tmp_path / "post.pt")
    post = Posterior.load(tmp_path / "post.pt", CASES[case][0]())
    found = torch.func.jacrev(lambda x: post.draws(x, differentiable=True).sum())(RAW[:2])
    x = RAW[:2].clone().requires_grad_()
    post.draws(x, differentiable=True).sum().backward()
    torch.testing.assert_close(found, x.grad)
    assert found.all()


@pytest.mark.parametrize("form", [tuple, Batch, lambda x: {"left": x[0], "right": x[1]}])
def test_gradients_reach_one_of_several_inputs(form):
    post = quick(two_inputs, ((X[:, :1], X[:, 1:]), Y), steps=100)
    left = X[:2, :1].clone().requires_grad_()
    post.predict(form((left, X[:2, 1:])), differentiable=True).probs[:, 1].sum().backward()
    assert (left.grad > 0).all()


@pytest.mark.parametrize("x", [RAW.numpy(), RAW.tolist(), TensorDataset(RAW), tuple(RAW[:2])])
def test_only_a_tensor_has_gradients(x):
    with pytest.raises(TypeError, match="differentiable=True"):
        fitted("classes").predict(x, differentiable=True)


@pytest.mark.filterwarnings("error")
def test_a_lost_gradient_is_warned_of_only_if_it_was_asked_for():
    post, x = fitted("classes"), RAW[:2].clone().requires_grad_()
    with pytest.warns(UserWarning, match="differentiable=True"):
        assert not post.predict(x).probs.requires_grad
    with pytest.warns(UserWarning, match="differentiable=True"):
        torch.func.grad(lambda x: post.draws(2 * x).sum())(RAW[:2])
    post.predict(2 * x)
    with torch.no_grad():
        post.predict(x)


# Fewer samples


@pytest.mark.parametrize("case", ["numbers", "head", "BatchNorm", "laplace"])
def test_a_thinned_posterior_has_every_fifth_sample_and_is_stored_whole(case, tmp_path):
    post = fitted(case)
    few = post.thinned(4)
    torch.testing.assert_close(few.draws(RAW), post.draws(RAW)[:, 4::5])
    assert (len(post), len(few), few.sharpness) == (20, 4, post.sharpness)
    post.save(tmp_path / "all.pt")
    few.save(tmp_path / "few.pt")
    assert (tmp_path / "few.pt").stat().st_size < (tmp_path / "all.pt").stat().st_size / 2
    Posterior.load(tmp_path / "few.pt", CASES[case][0](), folder=tmp_path / "folder")
    loaded = Posterior.load(tmp_path / "folder", CASES[case][0]())
    assert loaded.draws(RAW).equal(few.draws(RAW))


def test_thinning_keeps_each_samples_noise_and_leaves_the_original_alone():
    post = fitted("numbers")
    assert post.thinned(4).predict(RAW).noise_std.equal(post.predict(RAW).noise_std[4::5])
    assert post.thinned(1000).draws(RAW).equal(post.draws(RAW))
    classes = fitted("classes")
    few = classes.thinned(3)
    few.sharpness = 7
    few.collect()
    assert classes.sharpness != 7 and len(classes) == 20


def test_one_random_sample_may_be_any_and_depends_only_on_the_seed():
    post = collected(nn.Linear(4, 1), 4, likelihood="gaussian", noise_std=1.0)
    drawn = [post.thinned(1, seed=seed).draws(X[:1]).item() for seed in [*range(30), 0]]
    assert set(drawn) == set(post.draws(X[:1]).flatten().tolist()) and drawn[0] == drawn[-1]


def test_a_thinned_folder_needs_its_folder_no_longer(tmp_path):
    post = collected(mlp(), 6, folder=tmp_path / "run")
    expected, few = post.draws(X)[:, -1:], pickle.dumps(post.thinned(2))
    (tmp_path / "run").rename(tmp_path / "moved")
    assert pickle.loads(few).draws(X).equal(expected)


@pytest.mark.parametrize("keep", [0, 0.5, None])
def test_keep_must_be_a_count(keep):
    with pytest.raises(ValueError, match="keep must be a whole number"):
        fitted("classes").thinned(keep)


# The weights themselves


@pytest.mark.filterwarnings("error:fit rescaled", "ignore:The chains have")
@pytest.mark.parametrize("method", ["langevin", "laplace"])
def test_a_lines_weights_in_the_datas_units_are_its_slopes(method):
    options = {"likelihood": "gaussian", "method": method, "standardise": False, "prior": 100}
    post = quick(lambda: nn.Linear(4, 1), (X, NUMBERS.float()), **options)
    slopes = post.draws(torch.eye(4)) - post.draws(torch.zeros(1, 4))
    torch.testing.assert_close(post.weights("weight"), slopes.mT, atol=1e-4, rtol=0)


@pytest.mark.parametrize("noise", [0.01, 0.3])
def test_error_bars_are_those_of_least_squares_or_else_warned_of(noise, recwarn):
    x = torch.linspace(-5, 5, 20)
    y = 2 * x + 1 + noise * torch.randn(20)
    options = {"standardise": False, "prior": 10, "steps": 2000, "chains": 4, "samples": 100}
    post = quick(lambda: nn.Linear(1, 1), (x, y), likelihood="gaussian", **options)
    ratio = post.weights("weight").std().item() / linregress(x, y).stderr
    said = " ".join(str(each.message) for each in recwarn)
    assert ("so little noise" in said, ratio > 2) == (noise == 0.01,) * 2
    assert noise == 0.01 or (not said and 0.8 < ratio < 1.3)


def formula_on(x, function):
    def make_model():
        a, b = map(nn.Parameter, 0.1 * torch.randn(2))
        return Custom(lambda model, x: function(model.a, model.b, x), a=a, b=b)

    options = {"standardise": False, "prior": 1e4, "samples": 100, "steps": 1500, "chains": 4}
    y = x / 2 + torch.randn(30, 1)
    return quick(make_model, (x, y), likelihood="gaussian", **options), y


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_line_on_the_years_has_the_error_bar_of_least_squares():
    years = torch.arange(1990.0, 2020.0)[:, None]
    post, y = formula_on(years, lambda a, b, x: a * x + b)
    slopes, exact = post.weights("a"), linregress(years[:, 0], y[:, 0])
    assert abs(slopes.mean() - exact.slope) < exact.stderr / 4
    assert 0.85 < slopes.std() / exact.stderr < 1.2


def test_parameters_that_the_data_cannot_tell_apart_are_warned_of():
    post, _ = formula_on(torch.arange(30.0)[:, None], lambda a, b, x: a * b * x)
    with pytest.warns(UserWarning, match="have not converged for a"):
        post.weights("a")


def test_rescaled_weights_are_warned_of_and_frozen_ones_repeat():
    with pytest.warns(UserWarning, match="not in its units"):
        frozen = fitted("head").weights("0.weight")
    assert frozen.shape == (2, 10, 8, 4) and (frozen == fitted("head").model[0].weight).all()


# New observations


def test_simulated_rows_share_their_samples_weights_but_not_their_noise():
    model = nn.Linear(1, 1, bias=False)
    post = Posterior(model, "gaussian", noise_std=3.0)
    for slope in [-1.0, 1.0] * 200:
        nn.init.constant_(model.weight, slope)
        post.collect()
    totals = post.predict(torch.ones(300, 1)).simulate().sum((1, 2))
    noise = totals - torch.tensor([-300.0, 300.0] * 200)
    assert noise.std().item() == pytest.approx(3 * 300**0.5, rel=4 / 800**0.5)


@pytest.mark.parametrize("case", ["numbers", "own noise", "counts"])
def test_simulated_observations_fall_within_the_intervals(case):
    prediction = fitted(case).predict(RAW)
    drawn, (low, high) = prediction.simulate(), prediction.interval(0.8)
    assert drawn.shape == prediction.samples.shape
    error = 4 * (0.8 * 0.2 / drawn.numel()) ** 0.5
    assert ((low < drawn) & (drawn < high)).double().mean() < 0.8 + error
    assert ((low <= drawn) & (drawn <= high)).double().mean() > 0.8 - error
