"""The library's samplers in a user's training loop."""

import copy
import io
import math
import pickle
import subprocess
import sys
import warnings
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from ngld_nb.optim import ASGLD, EKSGLD, KSGLD, PSGLD, SGHMC, SGLD, SGNHT, Cyclical, Diverged

FULL = {"momentum": 0.8, "trust_region": 0.03, "update_every": 2, "refresh_every": 4}
SAMPLERS = {
    "sgld": lambda model, **k: SGLD(model, 0.01, num_data=100, **k),
    "psgld": lambda model, **k: PSGLD(model, 0.001, num_data=100, **k),
    "sghmc": lambda model, **k: SGHMC(model, 0.001, num_data=100, **k),
    "sgnht": lambda model, **k: SGNHT(model, 0.001, num_data=100, **k),
    "asgld": lambda model, **k: ASGLD(model, 0.01, num_data=100, **k),
    "ksgld": lambda model, **k: KSGLD(
        model, 0.01, num_data=100, noise_correction=True, **FULL, **k
    ),
    "eksgld": lambda model, **k: EKSGLD(
        model, 0.01, num_data=100, likelihood="categorical", **FULL, **k
    ),
}
each_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
each_kronecker = pytest.mark.parametrize("kind", [KSGLD, EKSGLD])
generator = torch.Generator().manual_seed(1)
X, Y = torch.randn(12, 2, 5, 5, generator=generator), torch.randint(3, (12,), generator=generator)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.GroupNorm(1, 3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 3)
    )


def train(model, sampler, steps=1, x=X):
    for _ in range(steps):
        sampler.zero_grad()
        F.cross_entropy(model(x), Y).backward()
        sampler.step()


def weights(model):
    return copy.deepcopy(model.state_dict())


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@each_sampler
@pytest.mark.parametrize("stop", [0, 3, 4])
def test_a_saved_chain_continues_bit_for_bit(make, stop):
    model, fresh = network(), network()
    sampler, resumed = make(model, seed=1, burn_in=2), make(fresh, seed=2, burn_in=2)
    train(model, sampler, stop)
    fresh.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(sampler.state_dict()))
    train(model, sampler, 6)
    train(fresh, resumed, 6)
    same(weights(fresh), weights(model))


@each_sampler
def test_a_cyclical_chain_restarts_and_resumes(make):
    def start():
        model = network()
        sampler = make(model, seed=0)
        explore = 0 if isinstance(sampler, ASGLD) else 0.5
        return model, sampler, Cyclical(sampler, period=4, explore=explore)

    def run(model, sampler, schedule, steps):
        seen = []
        for _ in range(steps):
            group = sampler.param_groups[0]
            seen.append((group["lr"] / group["initial_lr"], group.get("temperature")))
            train(model, sampler)
            schedule.step()
        return seen

    first, second = start(), start()
    rates, temperatures = zip(*run(*first, 5), strict=True)
    assert rates == pytest.approx([1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5, 1])
    assert temperatures == ((None,) * 5 if isinstance(first[1], ASGLD) else (0, 0, 1, 1, 0))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(through_a_file(old.state_dict()))
    assert run(*first, 6) == run(*second, 6)
    same(weights(second[0]), weights(first[0]))


def test_exploring_needs_a_temperature():
    with pytest.raises(ValueError, match="ASGLD has no temperature"):
        Cyclical(SAMPLERS["asgld"](network()), 10, explore=0.5)


def test_a_foreign_state_is_refused():
    state = SAMPLERS["ksgld"](network()).state_dict()
    with pytest.raises(ValueError, match="from KSGLD, not EKSGLD"):
        SAMPLERS["eksgld"](network()).load_state_dict(state)
    with pytest.raises(ValueError, match="another model"):
        SAMPLERS["ksgld"](nn.Linear(2, 2)).load_state_dict(state)
    state["sampler"]["version"] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        SAMPLERS["ksgld"](network()).load_state_dict(state)


@each_sampler
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e20])
def test_a_bad_gradient_changes_nothing(make, bad):
    model = network()
    sampler = make(model)
    train(model, sampler, 2)
    F.cross_entropy(model(X), Y).backward()
    model[4].bias.grad[1] = bad
    before, state = weights(model), pickle.dumps(copy.deepcopy(sampler.state_dict()), protocol=5)
    with pytest.raises(ValueError, match=r"gradient of 4\.bias"):
        sampler.step()
    same(weights(model), before)
    same(tensors_in(sampler.state_dict()), tensors_in(pickle.loads(state)))


def tensors_in(state):
    return [v for v in torch.utils._pytree.tree_leaves(state) if isinstance(v, torch.Tensor | int)]


@each_sampler
def test_nothing_moves_at_rate_zero(make):
    model = network()
    sampler = make(model)
    train(model, sampler, 3)
    torch.optim.lr_scheduler.LambdaLR(sampler, lambda k: 0.0)
    before = weights(model)
    train(model, sampler, 3)
    same(weights(model), before)


@each_sampler
@pytest.mark.parametrize("frozen", ["0.weight", "0.bias", "1.weight"])
def test_only_frozen_and_unused_parameters_stay(make, frozen):
    model = network()
    model.register_parameter("unused", nn.Parameter(torch.tensor(1.0)))
    model.get_parameter(frozen).requires_grad_(False)
    before = weights(model)
    train(model, make(model), 3)
    assert {k for k, v in weights(model).items() if v.equal(before[k])} == {frozen, "unused"}


@each_sampler
def test_groups_and_subsets(make):
    model = network()
    groups = [{"params": [model[0].weight], "lr": 0.0}, {"params": [model[0].bias]}]
    sampler, before = make(model, params=groups), weights(model)
    sampler.add_param_group({"params": [model[4].weight]})
    train(model, sampler, 3)
    assert {k for k, v in weights(model).items() if not v.equal(before[k])} == {
        "0.bias",
        "4.weight",
    }


@each_sampler
def test_a_closure_gives_the_same_step(make):
    model, other = network(), network()
    train(model, make(model, seed=0), 3)
    sampler = make(other, seed=0)

    def closure():
        loss = F.cross_entropy(other(X), Y)
        sampler.zero_grad()  # between the passes, as Lightning does it
        loss.backward()
        return loss

    assert all(sampler.step(closure) > 0 for _ in range(3))
    same(weights(other), weights(model))


@each_sampler
def test_noise_starts_after_burn_in(make):
    a, b = network(), network()
    samplers = [make(model, burn_in=1, seed=seed) for seed, model in enumerate((a, b))]
    for sampler in samplers:
        if isinstance(sampler, EKSGLD):
            sampler._recorder.draw = None  # a sampled Fisher is random during burn-in too
    for expect_equal in (True, False):
        for model, sampler in zip((a, b), samplers, strict=True):
            train(model, sampler)
        assert a[4].weight.equal(b[4].weight) == expect_equal


@each_sampler
def test_float64_stays_float64(make):
    model = network().double()
    sampler = make(model)
    train(model, sampler, 3, X.double())
    state = [t for t in tensors_in(sampler.state_dict()) if torch.is_tensor(t)]
    assert {t.dtype for t in [*state, *model.parameters()]} == {torch.float64, torch.uint8}


@each_kronecker
def test_factors_are_float32_under_autocast(kind):
    model = network()
    sampler = kind(model, 0.01, num_data=100)
    with torch.autocast("cpu", torch.bfloat16):
        train(model, sampler)
    fields = sampler.state_dict()["blocks"][0]["fields"]
    assert fields["a_factor"].dtype == fields["curvature"].dtype == torch.float32


@each_kronecker
def test_micro_batches_and_stray_passes_give_the_same_step(kind):
    x, y = torch.randn(70, 2, 5, 5).double(), torch.randint(3, (70,))
    found = []
    for sizes in ([70], [31, 38, 1]):
        model = network().double()
        sampler = kind(model, 0.01, num_data=100, temperature=0)
        for xs, ys in zip(x.split(sizes), y.split(sizes), strict=True):
            (F.cross_entropy(model(xs), ys, reduction="sum") / 70).backward()
            if len(sizes) > 1:
                model(100 * xs)
                F.cross_entropy(copy.deepcopy(model)(100 * xs), ys).backward()
        sampler.step()
        found.append(weights(model))
    torch.testing.assert_close(*found, rtol=0, atol=1e-9)


@each_kronecker
def test_a_short_last_batch_and_an_evaluation_pass(kind):
    model = nn.Linear(3, 2)
    sampler = kind(model, 0.0, num_data=100, update_every=1, decay=0)
    for rows in (10, 3):
        x, delta = torch.randn(rows, 3), torch.randn(rows, 2)
        with torch.no_grad():
            model.eval()(100 * x)
        (model.train()(x) * delta).sum(1).mean().backward()
        sampler.step()
        sampler.zero_grad()
    fields = sampler.state_dict()["blocks"][0]["fields"]
    torch.testing.assert_close(fields["a_factor"][:3, :3], x.T @ x / 3)
    torch.testing.assert_close(fields["b_factor"], delta.T @ delta / 3)


def discarded_nan_batch(model, sampler):
    F.cross_entropy(model(X * math.nan), Y).backward()
    with pytest.raises(Diverged):
        sampler.step()
    model.zero_grad(set_to_none=False)
    F.cross_entropy(model(X), Y).backward()


def saliency_map(model, sampler):
    loss, z = F.cross_entropy(model(X), Y), X.clone().requires_grad_()
    torch.autograd.grad(model(z).sum(), z)
    loss.backward()


def two_backward_passes(model, sampler):
    half = F.cross_entropy(model(X), Y) / 2
    half.backward(retain_graph=True)
    half.backward()


@pytest.mark.parametrize("loop", [discarded_nan_batch, saliency_map, two_backward_passes])
def test_statistics_follow_the_gradients(loop):
    plain, model = network(), network()
    train(plain, EKSGLD(plain, 0.01, num_data=100, seed=0))
    sampler = EKSGLD(model, 0.01, num_data=100, seed=0)
    loop(model, sampler)
    sampler.step()
    same(weights(model), weights(plain))


def train_scaled(model, sampler, scaler, steps, clip=None):
    for _ in range(steps):
        sampler.zero_grad()
        scaler.scale(F.cross_entropy(model(X), Y)).backward()
        if clip:
            scaler.unscale_(sampler)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(sampler)
        scaler.update()


@each_sampler
@pytest.mark.parametrize("scale", [0.25, 2.0, 2.0**16])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_grad_scaler_changes_no_bit(make, scale, clip):
    """The scale doubles as the chain runs, and the chain is resumed halfway."""
    plain, model = network(), network()
    train_scaled(plain, make(plain, seed=0), torch.amp.GradScaler("cpu", enabled=False), 8, clip)
    scaler = torch.amp.GradScaler("cpu", scale, growth_interval=3)
    first, resumed = make(model, seed=0), make(model)
    train_scaled(model, first, scaler, 3, clip)
    resumed.load_state_dict(first.state_dict())
    train_scaled(model, resumed, scaler, 5, clip)
    same(weights(model), weights(plain))


@each_kronecker
def test_a_step_that_the_scaler_skips_leaves_no_trace(kind):
    plain, model = network(), network()
    train(plain, kind(plain, num_data=100, seed=0), 2)
    sampler, scaler = kind(model, num_data=100, seed=0), torch.amp.GradScaler("cpu", 64.0)
    scaler.scale(math.inf * F.cross_entropy(model(X), Y)).backward()
    scaler.step(sampler)
    scaler.update()
    train_scaled(model, sampler, scaler, 2)
    same(weights(model), weights(plain))


@each_kronecker
@pytest.mark.parametrize("done", [0, 10])
def test_a_scale_that_is_divided_out_by_hand_is_refused(kind, done):
    model = network()
    first, sampler = kind(model, num_data=100), kind(model, num_data=100)
    train(model, first, done)
    sampler.load_state_dict(first.state_dict())
    sampler.zero_grad()
    (4096 * F.cross_entropy(model(X), Y)).backward()
    for p in model.parameters():
        p.grad /= 4096
    with pytest.raises(ValueError, match=r"GradScaler\.step"):
        sampler.step()


@each_sampler
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_that_holds_its_sampler_can_be_copied(make, clone):
    model = network()
    model.sampler = make(model)
    train(model, model.sampler, 2)
    twin = clone(model)
    for each in (model, twin):
        train(each, each.sampler, 3)
    same(weights(twin), weights(model))


def test_what_would_be_silently_wrong_is_refused():
    model = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="cannot set 'weight_decay'"):
        SGLD(model, 0.1, num_data=10, params=[{"params": [model.weight], "weight_decay": 0.1}])
    with pytest.raises(ValueError, match="Half-precision"):
        SGLD(network().bfloat16(), 0.1, num_data=10)
    sampler = EKSGLD(model, 0.1, num_data=10, likelihood="categorical")
    with pytest.raises(ValueError, match="two or more classes"):
        model(torch.ones(3, 2))
    sampler.param_groups[0]["lr"] = -0.1
    with pytest.raises(ValueError, match="lr must be"):
        sampler.step()


def test_an_eksgld_step_against_a_dense_computation():
    """Per-example autograd gradients, dense Kronecker products and the trust region."""
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(inplace=True), nn.Flatten()).double()
    x, y = torch.randn(9, 2, 3).double(), torch.randint(4, (9,))

    def flat(weight, bias):
        return torch.cat([weight, bias[:, None]], 1).flatten()

    losses = F.cross_entropy(model(x), y, reduction="none")
    G = torch.stack(
        [flat(*torch.autograd.grad(v, model.parameters(), retain_graph=True)) for v in losses]
    )
    w = flat(*model.parameters()).detach()
    sampler = EKSGLD(model, 10, num_data=50, temperature=0, prior_std=0.5, trust_region=0.01)
    F.cross_entropy(model(x), y).backward()
    sampler.step()

    fields = sampler.state_dict()["blocks"][0]["fields"]
    U = torch.kron(fields["left"].contiguous(), fields["right"].contiguous())
    P = U @ (1 / ((G @ U).square().mean(0) + 0.1)).diag() @ U.T
    D = G.mean(0) + w / (50 * 0.5**2)
    torch.testing.assert_close(flat(*model.parameters()), w - (0.01 / (D @ P @ D)).sqrt() * P @ D)


def test_the_sampled_fisher_is_the_softmax_covariance():
    model = nn.Linear(1, 3)
    sampler = KSGLD(model, 0.0, num_data=1, likelihood="categorical")
    logits = model(torch.ones(20_000, 1))
    F.cross_entropy(logits, torch.zeros(20_000).long()).backward()
    sampler.step()
    p = logits[0].detach().softmax(0)
    found = sampler.state_dict()["blocks"][0]["fields"]["b_factor"]
    torch.testing.assert_close(found, p.diag() - p.outer(p), rtol=0, atol=5 * 0.5 / 20_000**0.5)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.tied = nn.Embedding(3, 4), nn.Linear(4, 3, bias=False)
        self.tied.weight = self.embedding.weight
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.depthwise = nn.Conv1d(4, 4, 1, groups=4)
        self.twice, self.uncalled = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.lstm, self.norms = nn.LSTM(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4))

    def forward(self, tokens):
        h = self.twice(self.embedding(tokens))
        h = self.lstm(self.attention(h, h, h)[0])[0]
        h = self.norms(self.depthwise(h.mT).mean(2))
        return self.scale * self.tied(self.twice(h) @ self.uncalled.weight)


@each_kronecker
@pytest.mark.parametrize("likelihood", [None, "categorical"])
def test_other_layers_fall_back_to_the_diagonal(kind, likelihood):
    model = Odd()
    sampler, before = kind(model, 0.01, num_data=100, likelihood=likelihood), weights(model)
    train(model, sampler, 2, torch.randint(3, (12, 5)))
    kinds = sampler.preconditioners()
    assert list(kinds) == [name for name, _ in model.named_parameters()]
    assert {k for k, v in kinds.items() if v == "kronecker"} == {"twice.weight", "twice.bias"}
    assert all(v.isfinite().all() and not v.equal(before[k]) for k, v in weights(model).items())


@each_kronecker
def test_the_run_goes_on_when_the_eigensolver_fails(kind, monkeypatch):
    def fail(matrix):
        raise torch.linalg.LinAlgError

    model = network()
    sampler = kind(model, 0.05, num_data=100, temperature=0, refresh_every=1)
    train(model, sampler)
    before = F.cross_entropy(model(X), Y)
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    train(model, sampler, 3)
    assert F.cross_entropy(model(X), Y) < before


@each_kronecker
@pytest.mark.parametrize("x", [torch.zeros(12, 6), torch.ones(12, 6)], ids=["zero", "rank one"])
def test_degenerate_factors(kind, x):
    model = nn.Sequential(nn.Linear(6, 5, bias=False), nn.ReLU(), nn.Linear(5, 3))
    before = F.cross_entropy(model(x), Y)
    train(model, kind(model, num_data=100, temperature=0, refresh_every=2), 10, x)
    assert F.cross_entropy(model(x), Y) < before


@each_kronecker
def test_a_50000_way_output_gets_a_diagonal_factor(kind):
    model = nn.Linear(4, 50_000)
    sampler, x = kind(model, 1.0, num_data=10**6), torch.randn(12, 4)
    before = F.cross_entropy(model(x), Y)
    train(model, sampler, 2, x)
    fields = sampler.state_dict()["blocks"][0]["fields"]
    assert (fields["b_factor"].shape, fields["a_factor"].shape) == ((50_000,), (5, 5))
    assert F.cross_entropy(model(x), Y) < before


@each_kronecker
def test_a_replaced_sampler_is_like_a_first_one(kind):
    model, other = network(), network()
    old = kind(model, 0.01, num_data=100)
    for each in (model, other):
        train(each, kind(each, 0.01, num_data=100, seed=0), 3)
    same(weights(model), weights(other))
    assert old.state_dict()["blocks"][0]["fields"]["updates"] == 0


@each_kronecker
def test_no_hook_outlives_its_sampler(kind):
    model = network()
    sampler = kind(model, 0.01, num_data=100)
    train(model, sampler)
    same(pickle.loads(pickle.dumps(model))(X), model(X))
    del sampler
    assert not any(module._forward_hooks for module in model.modules())


@each_kronecker
def test_bypassing_the_model_needs_a_batch_size(kind):
    model, other = network(), network()
    with pytest.raises(ValueError, match="batch_size="):
        train(model.forward, kind(model, 0.01, num_data=100))
    train(model.forward, kind(model, 0.01, num_data=100, batch_size=12, seed=0))
    train(other, kind(other, 0.01, num_data=100, seed=0))
    same(weights(model), weights(other))


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"num_data": 0},
        {"temperature": -1},
        {"prior_std": 0},
        {"burn_in": 1.5},
        {"momentum": 1},
        {"damping": 0},
        {"likelihood": "poisson"},
        {"refresh_every": 0},
        {"noise_correction": "false"},
        {"noise_correction": True, "likelihood": "gaussian"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        EKSGLD(network(), **{"lr": 0.1, "num_data": 10} | bad)


@each_sampler
def test_parameters_in_place_of_the_model(make):
    with pytest.raises(TypeError, match="the model itself"):
        make(network().parameters())


def test_importing_the_samplers_stays_light():
    code = "import sys, ngld_nb.optim; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in loaded
    assert not {
        "matplotlib",
        "pandas",
        "nbdev",
        "fastcore",
        "IPython",
        "papermill",
        "sklearn",
    } & set(loaded)


@each_sampler
@pytest.mark.parametrize("dtypes", [*permutations([torch.float32, torch.float64])], ids=str)
def test_a_loaded_state_takes_the_dtype_of_the_weights(make, dtypes):
    before, after = dtypes
    model = network().to(before)
    sampler = make(model, seed=0)
    train(model, sampler, 3, X.to(before))
    cast = copy.deepcopy(model).to(after)
    resumed = make(cast)
    resumed.load_state_dict(through_a_file(sampler.state_dict()))
    state = [t for t in tensors_in(resumed.state_dict()) if torch.is_tensor(t)]
    assert {t.dtype for t in state} <= {after, torch.uint8}
    train(cast, resumed, 3, X.to(after))


@each_sampler
def test_a_loaded_state_shares_no_memory_with_its_source(make):
    def addresses(sampler):
        state = sampler.state_dict() | {"sampler": None}
        return {t.data_ptr() for t in tensors_in(state) if torch.is_tensor(t)}

    model = network()
    sampler, resumed = make(model), make(network())
    train(model, sampler, 2)
    resumed.load_state_dict(sampler.state_dict())
    assert not addresses(sampler) & addresses(resumed)


@each_sampler
def test_renaming_a_class_does_not_change_the_saved_state(make):
    def kinds():
        state = sampler.state_dict()
        return [part["kind"] for part in [state["sampler"], *state.get("blocks", [])]]

    sampler = make(network())
    classes = [type(sampler), *(type(b.preconditioner) for b in getattr(sampler, "_blocks", []))]
    released = [kind.__name__ for kind in classes]
    try:
        for kind in classes:
            kind.__name__ = "Renamed"
        assert kinds() == released
    finally:
        for kind, name in zip(classes, released, strict=True):
            kind.__name__ = name


class Padded(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.words = nn.Embedding(3, 4, padding_idx=-1, sparse=not tied)
        self.bag = nn.EmbeddingBag(3, 4, padding_idx=1)
        self.head = nn.Linear(4, 3)
        nn.init.ones_(self.bag.weight[1])  # a pad need not be zero, and the prior must not pull it
        if tied:
            self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.words(tokens).mean(1) + self.bag(tokens))


@each_sampler
@pytest.mark.parametrize("tied", [False, True])
def test_padding_rows_stay_and_the_others_move(make, tied):
    model = Padded(tied)
    before = weights(model)
    train(model, make(model, prior_std=0.1), 6, torch.randint(3, (12, 5)))
    for name, moved in {"words": [True, True, False], "bag": [True, False, True]}.items():
        change = weights(model)[f"{name}.weight"] - before[f"{name}.weight"]
        assert change.any(1).tolist() == moved


def test_a_saved_momentum_does_not_move_a_padding_row():
    model, unpadded = Padded(tied=True), Padded(tied=True)
    unpadded.words.padding_idx = None
    old, tokens = SAMPLERS["sghmc"](unpadded), torch.randint(3, (12, 5))
    train(unpadded, old, 2, tokens)
    sampler = SAMPLERS["sghmc"](model)
    sampler.load_state_dict(old.state_dict())
    train(model, sampler, 2, tokens)
    assert not model.words.weight[-1].any()


def test_the_thermostat_does_not_count_a_padding_row():
    """Half of the entries are held. Counting them would double the variance of the rest."""
    chains = 4000
    model = nn.Embedding(2, chains, padding_idx=0)
    sampler = SGNHT(model, 0.002, num_data=1, seed=0)
    for _ in range(1000):
        sampler.zero_grad()
        (0 * model.weight).sum().backward()
        sampler.step()
    tolerance = 4 * (2 / chains) ** 0.5
    assert not model.weight[0].any()
    assert abs(model.weight[1].var() - 1) < tolerance
    assert abs(sampler.kinetic_temperature() - 1) < tolerance


@each_kronecker
def test_slow_eigendecompositions_are_announced_before_the_first_step(kind):
    model = nn.Sequential(nn.Linear(2, 512), nn.Conv2d(512, 2, 3), nn.Linear(2, 4096))
    with pytest.warns(RuntimeWarning, match=r"of 1\.weight, 2\.weight are up to 4,608.*max_width="):
        kind(model, num_data=100)
    with warnings.catch_warnings(action="error"):
        kind(model, num_data=100, max_width=1024)
        kind(model, num_data=100, params=model[0].parameters())
        model[1:].requires_grad_(False)
        kind(model, num_data=100)


def heard_while_clipping(make, bound, steps=60, burn_in=0):
    model = network()
    sampler = make(model, seed=0, burn_in=burn_in)
    with warnings.catch_warnings(record=True, action="always") as heard:
        train_scaled(model, sampler, torch.amp.GradScaler("cpu", enabled=False), steps, bound)
    return [str(warning.message) for warning in heard]


@pytest.mark.parametrize("name", sorted(SAMPLERS.keys() - {"asgld"}))
def test_clipped_gradients_are_warned_of_once_they_matter(name):
    (words,) = heard_while_clipping(SAMPLERS[name], 0.25)
    assert "clipped: their norm was 0.25" in words
    assert heard_while_clipping(SAMPLERS[name], None) == []
    assert heard_while_clipping(SAMPLERS[name], 0.25, burn_in=60) == []


@each_kronecker
@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_may_hold_a_parameter_of_the_users_own(kind, bias):
    model = nn.Linear(5, 3, bias=bias)
    model.scale = nn.Parameter(torch.ones(1))
    sampler = kind(model, num_data=100)
    (model.scale * model(X)).square().mean().backward()
    sampler.step()
    kinds = sampler.preconditioners()
    assert kinds.pop("scale") == "diagonal" and set(kinds.values()) == {"kronecker"}


def test_whatever_is_shaped_like_a_bias_shares_the_block_as_in_stored_states():
    pruned = prune.l1_unstructured(nn.Linear(5, 4), "bias", 0.5)
    noisy = nn.Linear(5, 1, bias=False)
    noisy.log_noise = nn.Parameter(torch.zeros(1))
    for model in (pruned, noisy):
        assert len(EKSGLD(model, num_data=100).state_dict()["blocks"]) == 1
