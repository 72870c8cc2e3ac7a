"""`fit` on the models, inputs and loaders that people bring: a right result, or a named cause."""

import copy
import math
import random
import warnings
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import Custom, Rows, X, Y, accuracy, mlp, quick, two_inputs
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from ngld_nb import Batch, Posterior, fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a false alarm is a fault too


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


LEFT, RIGHT = X[:, :1], X[:, 1:]
Pair = namedtuple("Pair", "left right")
SEVERAL = {
    "tuple": ((LEFT, RIGHT), Y),
    "named tuple of arrays": (Pair(LEFT.double().numpy(), RIGHT.numpy()), Y.numpy()),
    "dict": ({"right": RIGHT, "left": LEFT}, Y),
    "TensorDataset": TensorDataset(LEFT, RIGHT, Y),
    "loader of triples": DataLoader(TensorDataset(LEFT, RIGHT, Y), 64, shuffle=True),
    "Dataset of nested pairs": Rows(lambda i: ((LEFT[i], RIGHT[i]), int(Y[i]))),
    "Dataset of dicts": Rows(lambda i: {"left": LEFT[i], "right": RIGHT[i], "labels": Y[i]}),
    "Batch": Batch((LEFT, RIGHT), Y),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_inputs(form):
    data = SEVERAL[form]
    post = quick(two_inputs, data, validation=data)
    expected = post.predict((LEFT, RIGHT)).probs
    assert accuracy(post, (LEFT, RIGHT)) > 0.95
    same = [{"left": LEFT, "right": RIGHT}, Batch((LEFT, RIGHT))]
    for x in same + ([data] if isinstance(data, Dataset) else []):
        torch.testing.assert_close(post.predict(x, batch_size=77).probs, expected)


@pytest.mark.parametrize("data", [Stream(), DataLoader(TensorDataset(X, Y), 50)])
def test_rows_in_a_fixed_but_fair_order(data):
    assert accuracy(quick(mlp, data)) > 0.95


def test_a_batch_is_never_split():
    edges, train, test = torch.randint(200, (2, 300)), torch.arange(150), torch.arange(150, 200)

    def convolve(m, x, edges, nodes):
        return m.net(x.index_add(0, edges[0], 0.05 * x[edges[1]]))[nodes]

    post = quick(
        lambda: Custom(convolve, net=mlp()), Batch((X, edges, train), Y[train]), batch_size=8
    )
    assert post.predict(Batch((X, edges, test)), batch_size=8).report(Y[test])["accuracy"] > 0.9
    with pytest.raises(ValueError, match=r"Batch\(inputs, y\)"):
        post.predict((X, edges, test))


def test_a_sparse_matrix_in_a_batch():
    inputs = X, torch.eye(200).to_sparse()
    post = quick(lambda: Custom(lambda m, x, a: a @ m.net(x), net=mlp()), Batch(inputs, Y))
    assert accuracy(post, Batch(inputs)) > 0.95


def test_tables_are_matched_by_name_wherever_they_are(tmp_path):
    left, right = pd.DataFrame(LEFT, columns=["a"]), pd.DataFrame(RIGHT, columns=[*"bcd"])
    y = pd.DataFrame({"u": Y, "v": X[:, 2] > 0})
    quick(two_inputs, ((left, right), y), likelihood="bernoulli").save(tmp_path / "post.pt")
    post = Posterior.load(tmp_path / "post.pt", two_inputs())
    found = post.predict((left, right[[*"dbc"]]))
    assert found.probs.equal(post.predict((left, right)).probs)
    assert found.report(y[["v", "u"]])["accuracy"] > 0.95
    with pytest.raises(ValueError, match=r"x\[1\] has the columns"):
        post.predict((left, right.rename(columns={"b": "B"})))


@pytest.mark.parametrize("whole", [False, True])
def test_codes_beside_large_numbers(whole):
    def make():
        def both(m, x):
            return m.net(torch.cat([m.embed(x[:, 0].long()), x[:, 1:]], 1))

        return Custom(both, embed=nn.Embedding(3, 2), net=mlp(6))

    x = torch.cat([torch.arange(200)[:, None] % 3, 50_000 + 1000 * X], 1)
    x = x.long() if whole else x
    assert accuracy(quick(make, (x, Y)), x) > 0.95


def test_an_embedding_does_not_stop_a_table_being_scaled():
    def make():
        return Custom(
            lambda m, x: m.net(x + m.position.weight), position=nn.Embedding(1, 4), net=mlp()
        )

    x = (50_000 + 1000 * X).long()
    assert accuracy(quick(make, (x, Y)), x) > 0.95


def test_tokens_beside_counts():
    def make():
        return Custom(lambda m, t, c: m.embed(t) + m.net(c), embed=nn.Embedding(2, 2), net=mlp())

    inputs = (X[:, 2] > 0).to(torch.uint8), (2 * X).round().int()
    assert accuracy(quick(make, (inputs, Y)), inputs) > 0.85


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("method", ["langevin", "hmc", "map", "ensemble", "laplace", "swag"])
def test_a_padding_row_stays_at_zero(method, sparse):
    def make():
        return nn.Sequential(nn.Embedding(4, 2, padding_idx=0, sparse=sparse), nn.Flatten())

    tokens = 1 + Y[:, None]
    tokens[:5] = 0
    post = quick(make, (tokens, Y), method=method)
    assert not post.draws([[0]]).any() and accuracy(post, tokens) > 0.95


def stateful():
    def count(m, x):
        m.mean = 0.9 * m.mean + 0.1 * x.mean(0).detach() if m.training else m.mean
        return x - m.mean

    centre = Custom(count)
    centre.register_buffer("mean", torch.zeros(8))
    return nn.Sequential(nn.Linear(4, 8), centre, nn.Linear(8, 2))


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), mlp())


def with_attention():
    layer = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
    return Custom(
        lambda m, x: m.head(m.layer(x[:, None])[:, 0]) + m.net(x),
        layer=layer,
        head=mlp(),
        net=mlp(),
    )


ODD_MODELS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), mlp()),
    "in place": lambda: nn.Sequential(
        Custom(lambda m, x: x.mul_(2)), nn.Linear(4, 8), nn.ReLU(True), mlp(8)
    ),
    "checkpointed": lambda: Custom(
        lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=mlp()
    ),
    "buffer assigned": stateful,
    "weight norm": old_weight_norm,
    "attention": with_attention,
    "layer used twice": lambda: Custom(
        lambda m, x: m.net(m.a(m.a(x).tanh())), a=nn.Linear(4, 4), net=mlp()
    ),
    "zero head": lambda: nn.Sequential(mlp(4, 4), nn.Linear(4, 2).apply(zeroed)),
    "scalar weight": lambda: Custom(
        lambda m, x: m.gain * m.net(x), gain=nn.Parameter(torch.ones(())), net=mlp()
    ),
    "log-softmax": lambda: mlp().append(nn.LogSoftmax(1)),
    "compiled": lambda: torch.compile(mlp(), backend="eager"),
    "float64": lambda: mlp().double(),
    "bfloat16": lambda: mlp().bfloat16(),
}


def zeroed(layer):
    for weight in layer.parameters():
        nn.init.zeros_(weight)


@pytest.mark.parametrize("name", ODD_MODELS)
def test_odd_models_learn_and_come_back_from_a_file(name, tmp_path):
    for start in (ODD_MODELS[name], ODD_MODELS[name]()):
        post = quick(start, (X, Y))
        post.save(tmp_path / "post.pt")
        loaded = Posterior.load(tmp_path / "post.pt", ODD_MODELS[name]())
        assert accuracy(post) > 0.9 and loaded.predict(X).probs.equal(post.predict(X).probs)


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_normalisation_holds_in_every_sample(norm):
    post = quick(lambda: norm(nn.Linear(4, 2, bias=False)), (X, Y), standardise=False)
    assert (torch.linalg.matrix_norm(post.draws(torch.eye(4)), 2) - 1).abs().max() < 0.01


def test_each_samples_batch_norm_statistics_are_its_own():
    def make():
        return nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))

    post = quick(make, (X, Y), standardise=False)
    for sample in post._samples:
        own = sample["tensors"]
        mean = F.linear(X, own["0.weight"], own["0.bias"]).mean(0)
        torch.testing.assert_close(own["1.running_mean"], mean)


def test_a_buffer_that_is_assigned_follows_its_chain():
    post = quick(stateful, (X, Y), standardise=False)
    expected = post.model[0](X).mean(0)
    assert torch.cosine_similarity(post.model[1].mean, expected, 0) > 0.9


def trained_network():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    adam = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(200):
        adam.zero_grad()
        F.mse_loss(model(10 + X), NOISY).backward()
        adam.step()
    return model


NOISY = 5 + X[:, :1] + 0.2 * torch.randn(200, 1, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("params", "sampled"),
    [
        (None, "0.weight 0.bias 1.weight 1.bias 3.weight 3.bias"),
        ("last_layer", "3.weight 3.bias"),
        (["3", "0.bias"], "3.weight 3.bias 0.bias"),
    ],
)
def test_a_trained_model_is_a_start_and_is_never_changed(params, sampled):
    model = trained_network()
    before = copy.deepcopy(model.state_dict())
    post = quick(model, (10 + X, NOISY), likelihood="gaussian", params=params)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(weight.requires_grad for weight in post.model.parameters())
    moved = {name for name, w in post.model.named_parameters() if not w.equal(before[name])}
    assert moved == set(post.run["prior_std"]) == set(sampled.split())
    torch.testing.assert_close(
        post.draws(10 + X)[-1, -1], post.model.eval()(10 + X)
    )  # not rescaled
    assert post.predict(10 + X).report(NOISY)["rmse"] < 0.25


def test_a_backbones_work_does_not_grow_with_the_steps_or_the_samples():
    model, rows = nn.Sequential(nn.Linear(4, 30), nn.Tanh(), nn.Linear(30, 2)), []
    model[0].register_forward_hook(lambda _, x, f: rows.append(len(f)))
    loader = DataLoader(TensorDataset(X, Y), 10, shuffle=True)
    totals = []
    for steps, samples in [(200, 5), (400, 20)]:
        rows.clear()
        post = quick(model, loader, params="last_layer", steps=steps, samples=samples)
        assert accuracy(post, DataLoader(X, 10)) > 0.95
        totals.append(sum(rows))
    assert totals[0] == totals[1]


def test_an_augmentation_is_drawn_afresh_even_for_a_last_layer():
    seen = []

    def jittered(i):
        seen.append(random.random() + np.random.random() + float(torch.rand(())))
        return X[i] + 0.01 * seen[-1], Y[i]

    options = {"params": "last_layer", "steps": 100, "batch_size": 100}
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    first, second = (quick(model, Rows(jittered), **options).draws(X) for _ in range(2))
    assert len(set(seen)) > 100 * 100 and first.equal(second)


def test_forward_picks_the_output_and_is_asked_for_again(tmp_path):
    def make():
        return Custom(lambda m, x: {"logits": m.net(x)}, net=mlp())

    def logits(model, x):
        return model(x)["logits"]

    with pytest.raises(ValueError, match="forward="):
        quick(make, (X, Y))
    quick(make, (X, Y), forward=logits).save(tmp_path / "post.pt")
    with pytest.raises(ValueError, match="forward="):
        Posterior.load(tmp_path / "post.pt", make())
    assert accuracy(Posterior.load(tmp_path / "post.pt", make(), forward=logits)) > 0.95


def test_a_small_cnn_learns_in_few_steps():
    def make():
        return nn.Sequential(
            *(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 12, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10)),
        )

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    images = x.reshape(-1, 1, 8, 8) / 16
    post = quick(make, (images[::2], y[::2]), chains=1, steps=600)
    assert accuracy(post, images[1::2], y[1::2]) > 0.9


@pytest.mark.parametrize("standardise", [False, True])
def test_a_positive_output_fits_positive_targets(standardise):
    def make():
        return nn.Sequential(nn.Linear(4, 1), nn.Softplus())

    y = F.softplus(2 + 2 * X[:, :1]) + 0.1 * torch.randn(200, 1)
    post = quick(make, (X, y), likelihood="gaussian", standardise=standardise, steps=600)
    assert post.predict(X).report(y)["rmse"] < 0.12


def test_a_models_own_trouble_is_not_blamed_on_one_row_of_logits():
    model, x = nn.Linear(2, 2, bias=False), torch.tensor([[0.25, 0.75]])
    nn.init.eye_(model.weight)
    post = Posterior(model)
    post.collect()
    torch.testing.assert_close(post.predict(x).probs, x.softmax(1))
    post = Posterior(nn.Sequential(model, nn.Softmax(1)))
    post.collect()
    with pytest.raises(ValueError, match="drop its softmax"):
        post.predict(x)


def self_seeded():
    torch.manual_seed(42)
    return mlp()


UNRELATED = Y.roll(4)
BACKBONE = nn.Linear(4, 4).requires_grad_(False)
DATASET, SORTED = TensorDataset(X, Y), TensorDataset(X[Y.argsort()], Y.sort().values)


@pytest.mark.parametrize(
    ("make", "data", "options", "message"),
    [
        (self_seeded, (X, Y), {"standardise": False}, "identical weights.*seed"),
        (lambda: nn.Sequential(BACKBONE, mlp()), (X, Y), {}, "as if it were trained"),
        (mlp, DataLoader(DATASET, 50, sampler=WeightedRandomSampler(1.0 + Y, 200)), {}, "weighted"),
        (
            mlp,
            DataLoader(DATASET, 50, sampler=WeightedRandomSampler(1.0 + Y, 100, False)),
            {},
            "weig",
        ),
        (mlp, DataLoader(SORTED, 20), {}, "sorted.*shuffle=True"),
        (mlp, (X, UNRELATED), {}, "no better than ignoring the inputs"),
        (mlp, (X, Y), {"prior": 1e-3}, "no better than ignoring the inputs"),
        (mlp, (X, Y), {"validation": (X, UNRELATED), "method": "map"}, "200 validation rows"),
        (lambda: mlp(4, 1), (X, X[:, 0].roll(1)), {"likelihood": "student"}, "no better"),
        (lambda: mlp(4, 1), (X, 50 + 9 * UNRELATED), {"likelihood": "poisson"}, "no better"),
        (two_inputs, ((1e6 + LEFT, 1e6 + RIGHT), Y), {}, "no better.*scaled"),
    ],
)
def test_warnings(make, data, options, message):
    with pytest.warns(UserWarning) as heard:
        quick(make, data, **options)
    assert any(pd.Series([str(warning.message) for warning in heard]).str.contains(message))


def test_a_subset_and_dropped_rows_are_counted_rightly():
    """The posterior of a mean is as narrow as the rows that the loader draws from."""
    data = TensorDataset(torch.ones(200, 1), torch.zeros(200))
    loader = DataLoader(data, 40, sampler=SubsetRandomSampler(range(119)), drop_last=True)
    with pytest.warns(UserWarning, match="no better"):
        post = fit(
            nn.Linear(1, 1, bias=False),
            loader,
            likelihood=lambda f: torch.distributions.Normal(f, 1.0),
            **{"prior": 10, "chains": 32, "steps": 2000, "progress": False},
        )
    error = math.sqrt(2 / post.diagnose([[1.0]]).ess)
    assert post.draws([[1.0]]).var().item() * 119 == pytest.approx(1, abs=4 * error)
    assert 4 * error < 119 / 80 - 1


def leaky():
    return Custom(lambda m, x: m.net(F.dropout(x, 0.2)), net=mlp())


def normed():
    return nn.Sequential(nn.BatchNorm1d(4), mlp())


def last(values, value):
    return torch.cat([values[:-1], torch.tensor([value])])


@pytest.mark.parametrize(
    ("make", "data", "options", "message"),
    [
        (leaky, (X, Y), {}, "training=self.training"),
        (normed, DataLoader(DATASET, 199, shuffle=True), {}, "drop_last=True"),
        (lambda: mlp(4, 4), (X, X > 0), {}, "multi-label.*bernoulli"),
        (lambda: mlp(4, 1).append(nn.Sigmoid()), (X, Y), {"likelihood": "bernoulli"}, "sigmoid"),
        (mlp, (X, Y), {"likelihood": "bernoulli"}, "one logit for each label"),
        (lambda: mlp(4, 1), (X, 2 * Y - 1), {"likelihood": "bernoulli"}, "0 or 1"),
        (lambda: mlp(4, 1), (X, last(Y, -1)), {"likelihood": "poisson", "batch_size": 9}, "counts"),
        (lambda: mlp(4, 1), (X, X[:, 0]), {"likelihood": "heteroscedastic"}, "two numbers"),
        (mlp, DataLoader(TensorDataset(X, last(Y, 2)), 20), {}, "the label 2"),
        (mlp, (X, Y), {"likelihood": F.softplus}, "must return a torch.distributions"),
        (mlp, (X, Y), {"likelihood": nn.CrossEntropyLoss()}, "not a loss"),
        (
            lambda: mlp(4, 1),
            (X, X[:, 0]),
            {"likelihood": lambda f: EXPONENTIAL(f.exp())},
            "support",
        ),
        (lambda: mlp(5), (X, Y), {}, r"fails on these inputs \(x: \(200, 4\)"),
        (lambda: Custom(lambda m, x: m.net(x).detach(), net=mlp()), (X, Y), {}, "no gradient"),
        (
            lambda: Custom(lambda m, x: m.net(x) * x[:, :1].log(), net=mlp()),
            (X.abs(), Y),
            {},
            "standardise=",
        ),
        (two_inputs, ([LEFT, LEFT], Y), {}, "as a tuple"),
        (mlp, TensorDataset(X), {}, "must be a pair"),
        (mlp, Batch(X), {}, "must be a pair"),
        (mlp, (X, torch.full((200,), -100)), {}, "Every label"),
        (mlp, DataLoader(DATASET, 201, drop_last=True), {}, "yields nothing"),
        (mlp, (X, Y), {"params": "head"}, "names no weight"),
        (mlp, (X, Y), {"params": []}, "params is empty"),
        (mlp, (X, Y), {"prior": 0}, "prior must be"),
        (mlp, (X, Y), {"temperature": 0}, "temperature must be"),
        (mlp, (X, Y), {"temperature": "auto"}, "validation="),
        (mlp, (X, Y), {"validation": (X[:, :3], Y)}, r"In validation: x must be \(rows, 4\)"),
        (mlp, (X, Y), {"validation": (X, Y + 1)}, "In validation: y has the label 2"),
        (mlp, (X, Y), {"method": "nuts"}, "ensemble, hmc, langevin, laplace, map, swag"),
        (mlp, (X, Y), {"forward": "logits"}, "forward must be a function"),
        (mlp, (X, Y), {"samples": 10**9, "steps": 10**12}, "at most"),
        (lambda: mlp(4, 10**4), (X, Y), {"samples": 10**6, "steps": 10**8}, "folder="),
    ],
)
def test_refusals_come_before_any_sampling(make, data, options, message, monkeypatch):
    monkeypatch.delattr("ngld_nb.methods.underdamped.Underdamped.advance")
    with pytest.raises((ValueError, TypeError), match=message):
        quick(make, data, **options)


EXPONENTIAL = torch.distributions.Exponential


def test_loaders_to_predict_from():
    post = quick(mlp, (X, Y), steps=100)
    with pytest.raises(ValueError, match="shuffles"):
        post.predict(DataLoader(DATASET, batch_sampler=BatchSampler(RandomSampler(X), 32, False)))
    with pytest.raises(ValueError, match="drops rows"):
        post.predict(DataLoader(DATASET, batch_sampler=BatchSampler(range(200), 32, True)))
    with pytest.warns(UserWarning, match="the loader's order"):
        found = post.predict(DataLoader(DATASET, 32, sampler=range(199, -1, -1)))
    torch.testing.assert_close(found.probs, post.predict(X).probs.flip(0))


def test_a_loop_of_ones_own_is_told_of_dropout_that_stays_on():
    post = Posterior(leaky())
    post.collect()
    with pytest.warns(UserWarning, match="F.dropout"):
        post.predict(X)


def test_weights_behind_an_alias_are_refused():
    def make():
        model = Custom(lambda m, x: x @ m.mine[0].T, line=nn.Linear(4, 2))
        model.mine = [model.line.weight]
        return model

    post = Posterior(make())
    post.collect()
    for call in (lambda: quick(make(), (X, Y)), lambda: post.predict(X)):
        with pytest.raises(ValueError, match="an alias of its own"):
            call()


def test_a_softmax_by_hand_is_refused_and_a_sigmoid_on_classes_is_pointed_out():
    def by_hand(m, x):
        return m.net(x).exp() / m.net(x).exp().sum(1, keepdim=True)

    with pytest.raises(ValueError, match="drop its softmax"):
        quick(lambda: Custom(by_hand, net=mlp()), (X, Y))
    with pytest.warns(UserWarning, match="returns probabilities"):
        quick(lambda: mlp().append(nn.Sigmoid()), (X, Y))


def test_collecting_leaves_a_hidden_state_alone():
    def remember(m, x):
        m.hidden = m.net(x)
        return m.hidden

    model = Custom(remember, net=mlp())
    hidden = model(X)
    Posterior(model).collect()
    assert model.hidden is hidden


def test_a_padded_transformer_predicts_what_was_sampled():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)

    def pooled(m, x, padding):
        return m.net(m.encoder(x, src_key_padding_mask=padding).mean(1))

    model = Custom(pooled, encoder=nn.TransformerEncoder(layer, 1), net=mlp())
    inputs = X.reshape(40, 5, 4), (torch.arange(5) > 2).expand(40, 5)
    post = Posterior(model)
    post.collect()
    torch.testing.assert_close(post.draws(inputs)[0, 0], model(*inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "map", "prior": 3}, "Pass validation="), ({"temperature": 0.1}, "cold weights")],
)
def test_a_network_that_memorises_noise_is_not_trusted(options, message):
    def wide():
        return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))

    with pytest.warns(UserWarning, match=message):
        quick(wide, (torch.randn(200, 20), Y), steps=600, **options)


def test_a_dict_holds_its_labels_and_a_masked_graph_does_not_leak_them():
    post = quick(two_inputs, {"left": LEFT, "right": RIGHT, "labels": Y})
    assert accuracy(post, (LEFT, RIGHT)) > 0.95
    graph = SimpleNamespace(x=X, y=Y, train_mask=Y > 0, to=None)
    with pytest.raises(ValueError, match="train_mask"):
        quick(mlp, graph)


def test_the_frozen_start_of_a_sequential_runs_once_for_all_the_samples():
    model, calls = nn.Sequential(nn.Linear(4, 4), *mlp()), []
    post = quick(model, (X, Y), params=["1", "3"], samples=50)
    post.model[0].register_forward_hook(lambda *_: calls.append(None))
    assert accuracy(post) > 0.9 and len(calls) < 20 < len(post)


def test_a_sequential_that_is_only_a_list_of_layers_is_not_cut():
    def forward(model, x):
        return model.layers[2](model.layers[:2](x[:, None]).flatten(1))

    def make():
        frozen = nn.Conv1d(1, 3, 1).requires_grad_(False)
        return Custom(forward, layers=nn.Sequential(frozen, nn.Conv1d(3, 3, 1), nn.Linear(12, 2)))

    assert accuracy(quick(make(), (X, Y))) > 0.9


@pytest.mark.parametrize("method", ["langevin", "laplace"])
def test_a_compiled_part_gives_the_plain_model_s_samples(method):
    def probs(wrap):
        def make():
            return nn.Sequential(wrap(nn.Sequential(nn.Linear(4, 8), nn.GELU())), nn.Linear(8, 2))

        return quick(make, (X, (X[:, 0] > 0).long()), method=method).predict(X).probs

    compiled = probs(lambda part: torch.compile(part, backend="aot_eager", fullgraph=True))
    assert torch.equal(compiled, probs(lambda part: part))


def test_a_row_given_as_a_dict_is_told_what_to_pass():
    table = pd.DataFrame(X.numpy(), columns=list("abcd"))
    post = quick(mlp, (table, Y))
    row = table.iloc[0].to_dict()
    with pytest.raises(ValueError, match=r"pandas.DataFrame\(\[x\]\)"):
        post.predict(row)
    assert post.predict(pd.DataFrame([row])).probs.shape == (1, 2)
