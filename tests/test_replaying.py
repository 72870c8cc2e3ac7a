"""A tape gives autograd's bits, or is dropped. A run is the same with tapes and without."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from helpers import Custom, X, Y, draw, quick
from torch import nn
from torch.distributions import Normal

from ngld_nb.compiled import replaying
from ngld_nb.compiled.replaying import CHECK_EVERY, PATIENCE, Replayer, replayed
from ngld_nb.compiled.tapes import OffTape, Tape, record
from ngld_nb.target import assemble
from ngld_nb.target.batches import Batch
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.network import sampling_mode
from ngld_nb.target.starts import Maker

IDS = torch.arange(200) % 7
NUMBERS = X[:, 0].sin()


def residual(outputs=2, inputs=4):
    layers = {"a": nn.Linear(inputs, 6), "b": nn.Linear(6, 6), "c": nn.Linear(6, outputs)}
    return Custom(lambda m, x: m.c(m.a(x) + m.b(m.a(x).tanh())), **layers)


def grouped():
    layers = {"effects": nn.Parameter(torch.randn(7)), "slopes": nn.Parameter(torch.randn(4))}
    return Custom(lambda m, x, group: m.effects[group] + x @ m.slopes, **layers)


def attending():
    def forward(m, tokens):
        h = m.embedding(tokens)
        return m.head(m.norm(h + (h @ h.mT).softmax(2) @ h).mean(1))

    layers = {"embedding": nn.Embedding(7, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 2)}
    return Custom(forward, **layers)


def on_changed(change):
    def forward(m, *inputs):
        return m.b(m.a(change(*inputs)).tanh())

    return lambda: Custom(forward, a=nn.Linear(4, 6), b=nn.Linear(6, 2))


def targets_of(make, data, likelihood="categorical"):
    law = likelihood_of(likelihood)
    problem = assemble(Maker(make, None, 0), data, law, chains=3, batch_size=20, standardise=False)
    assert problem.target.together
    return problem.target, replayed(problem.target, problem.weights), problem.weights


def assert_alike(plain, taped, weights, batches):
    with sampling_mode(plain.network.model):
        for batch in batches:
            weights = {name: w * (1 + 0.01 * torch.randn_like(w)) for name, w in weights.items()}
            found, expected = (t.misfit_and_gradient(weights, batch) for t in (taped, plain))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


REPLAYED = {
    "residual": (residual, (X, Y)),
    "a short last batch": (residual, (X[:59], Y[:59])),
    "labels left out": (residual, (X, Y.where(IDS > 0, -100))),
    "two inputs": (grouped, ((X, IDS), NUMBERS), "student"),
    "keywords": (grouped, ({"x": X, "group": IDS}, NUMBERS), "gaussian"),
    "attention": (attending, (torch.stack([IDS, IDS.flip(0), Y], 1), Y)),
    "float64": (lambda: residual().double(), (X, Y)),
    "an own likelihood": (residual, (X, X[:, :2]), lambda f: Normal(f, 0.1 + f.square())),
    "inputs overwritten": (on_changed(lambda x: x.unsqueeze_(0).relu_()[0]), (X, Y)),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_a_tape_has_the_bits_of_autograd(name):
    plain, taped, weights = targets_of(*REPLAYED[name])
    assert_alike(plain, taped, weights, map(plain.data.batch, range(45)))
    assert taped.replayer.trusted and taped.replayer.tapes


# Each does one thing on the usual batches, and another on one with a value over 5.
RARE = {
    "a branch": lambda x: x / 2 if x.max() > 5 else x,
    "a number": lambda x: x / x.max().clamp(min=5).item(),
    "a shape": lambda x: x / (1 + len(x[x > 5])),
    "a list": lambda x: x / max(5, *x.flatten().tolist()),
    "an array": lambda x: x / max(5, x.detach().numpy().max()),
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_batch_between_two_checks_is_not_replayed_wrongly(name):
    plain, taped, weights = targets_of(on_changed(RARE[name]), (X, Y))
    batches = [plain.data.batch(number) for number in range(25)]
    batches[20] = Batch(10 * batches[20].inputs, batches[20].y)
    assert_alike(plain, taped, weights, batches)
    assert not taped.replayer.trusted


def test_a_rare_missing_target_is_left_out():
    plain, taped, weights = targets_of(residual, (X, X[:, :2]), "gaussian")
    batches = [plain.data.batch(number) for number in range(25)]
    batches[20] = Batch(batches[20].inputs, batches[20].y.where(batches[20].y > 0, torch.nan))
    assert_alike(plain, taped, weights, batches)


def test_inputs_that_are_not_tensors_are_never_replayed():
    plain, taped, weights = targets_of(on_changed(lambda x, scale=1: scale * x), (X, Y))
    batches = [Batch((X, 2 if number == 20 else 1), Y) for number in range(25)]
    assert_alike(plain, taped, weights, batches)


def test_a_changed_target_does_not_use_the_old_tapes():
    plain, taped, weights = targets_of(residual, (X, X[:, :2]), lambda f: Normal(f, 1.0))
    batches = [plain.data.batch(number) for number in range(20)]
    assert_alike(plain, taped, weights, batches)
    other = likelihood_of(lambda f: Normal(f, 2.0))
    changed = (replace(target, likelihood=other) for target in (plain, taped))
    assert_alike(*changed, weights, batches)


@pytest.mark.parametrize(("change", "noticed"), [(0, 0), (30, CHECK_EVERY)])
def test_what_python_alone_changes_is_noticed_at_the_next_check(change, noticed):
    replayer, x, passes = Replayer(), torch.ones(1), count()

    def function(inputs):
        return [inputs[0] * (next(passes) if call >= PATIENCE + change else -1)]

    for call in range(2 * CHECK_EVERY):  # noqa: B007
        replayer(function, {"x": x})
        if not replayer.trusted:
            break
    assert call == PATIENCE + noticed


def test_one_tensor_given_twice_is_two_inputs():
    tape = record(lambda pair: pair[0] - 2 * pair[1], [X, X])
    assert tape([X, 0 * X]).equal(X)


def test_a_tape_leaves_the_shapes_of_its_inputs_alone():
    x = torch.ones(3)
    assert record(lambda one: one[0].detach().unsqueeze_(0), [x])([x]).shape == (1, 3)
    assert x.shape == (3,)


def test_a_tensor_that_is_passed_by_name_is_refused():
    with pytest.raises(OffTape, match="by name"):
        record(lambda one: torch.neg(one[0], out=one[0] + 1), [X])


WIDE = draw(60, 120, seed=0) + 3
RUNS = {
    "on all rows": (residual, (X, Y), {}),
    "on batches": (grouped, ((X, IDS), NUMBERS), {"likelihood": "gaussian", "batch_size": 50}),
    "hmc": (residual, (X, Y), {"method": "hmc"}),
    "centred": (lambda: residual(inputs=120), (WIDE, Y[:60]), {"standardise": False}),
}


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_replayed_and_is_the_same_without_tapes(name, monkeypatch):
    make, data, options = RUNS[name]
    replay, replays = Tape.__call__, count()

    def counted(tape, inputs):
        next(replays)
        return replay(tape, inputs)

    monkeypatch.setattr(Tape, "__call__", counted)
    taped = quick(make, data, **options)
    made = next(replays)
    monkeypatch.setattr(replaying, "PATIENCE", 10**9)
    plain = quick(make, data, **options)
    assert made > 250 and next(replays) == made + 1
    assert taped.draws(data[0]).equal(plain.draws(data[0]))
