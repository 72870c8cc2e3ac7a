"""A small table is sampled on all its rows at once, if that leaves the posterior as it is."""

import copy

import pytest
import torch
from helpers import Custom, stopped
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from ngld_nb import fit
from ngld_nb.posterior import fitting, planning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the runs are short
X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
Y = X.sum(1)
ROWS = TensorDataset(X, Y)
BRIEF = {"likelihood": "gaussian", "chains": 1, "steps": 200, "progress": False}


def net(*middle):
    return lambda: nn.Sequential(nn.Linear(4, 8), *copy.deepcopy(middle), nn.Linear(8, 1))


def loader(rows=ROWS, size=16, **options):
    return DataLoader(rows, size, shuffle=True, **options)


class OneNoisyRow(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + torch.randn(4) * (index == 47), Y[index]


class NoisyLoader(DataLoader):
    def __iter__(self):
        return ((x + torch.randn_like(x), y) for x, y in super().__iter__())


class Movable(TensorDataset):
    def to(self, device):
        return self


class Fussy(nn.Module):
    def forward(self, x):
        assert x.shape[0] <= 16
        return x


def coupled_behind_zeros():
    model = net(nn.BatchNorm1d(8, track_running_stats=False))()
    nn.init.zeros_(model[-1].weight)
    return model


def pooling():
    parts = {"embed": nn.Embedding(4, 16), "last": nn.Linear(16, 1)}
    return Custom(lambda m, x: m.last(m.embed(x).mean(1)), **parts)


def two_inputs():
    parts = {"embed": nn.Embedding(2, 4), "net": net(nn.GELU())()}
    return Custom(lambda m, x, code: m.net(x + m.embed(code)), **parts)


def unfolding():
    parts = {"conv": nn.Conv1d(1, 16, 9), "last": nn.Linear(16, 1)}
    return Custom(lambda m, x: m.last(m.conv(x.repeat(1, 500)[:, None]).mean(2)), **parts)


def recurrent():
    parts = {"gru": nn.GRU(1, 4, batch_first=True), "last": nn.Linear(4, 1)}
    return Custom(lambda m, x: m.last(m.gru(x[..., None])[0][:, -1]), **parts)


@pytest.fixture
def sampled(monkeypatch):
    """The data of each run, which is not made."""

    def note(problem, *_):
        found.append(problem.target.data)
        raise InterruptedError

    def data_of(make, data, **options):
        with pytest.raises(InterruptedError):
            fit(make, data, **BRIEF | options)
        return found[-1]

    found = []
    monkeypatch.setattr(fitting, "explore", note)
    return data_of


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (net(nn.ReLU()), loader()),
        (net(nn.GELU(), nn.LayerNorm(8), nn.Dropout()), loader(size=10)),
        (two_inputs, loader(TensorDataset(X, (Y > 0).long(), Y))),
    ],
    ids=["compiled", "general", "two inputs"],
)
def test_every_row_is_in_the_one_batch_with_its_target(make, data, sampled):
    found = sampled(make, data, standardise=False, prior=1)
    inputs, y = found.batch(0).inputs, found.batch(0).y
    x = inputs[0] if isinstance(inputs, tuple | list) else inputs
    assert found.is_whole and found.weight == 1 and y.sort().values.equal(Y.sort().values)
    torch.testing.assert_close(x.sum(1), y)


def test_rounding_in_standardised_rows_is_no_augmentation(sampled):
    rows = TensorDataset(X.double() / 3, Y.double() / 3)
    assert sampled(lambda: net(nn.GELU())().double(), loader(rows)).is_whole


def test_a_dataset_that_can_be_moved_is_no_graph(sampled):
    assert sampled(net(nn.ReLU()), Movable(X.repeat(50, 1), Y.repeat(50))).is_whole


KEPT = {
    "asked for": (net(nn.GELU()), (X, Y), {"batch_size": 16}),
    "an optimiser": (net(nn.GELU()), loader(), {"method": "ensemble", "prior": 1}),
    "map": (net(nn.GELU()), loader(), {"method": "map"}),
    "one row augmented": (net(nn.ReLU()), DataLoader(OneNoisyRow(), 16), {}),
    "augmented by the loader": (net(nn.GELU()), NoisyLoader(ROWS, 16, shuffle=True), {}),
    "own collate": (net(nn.ReLU()), loader(collate_fn=lambda rows: default_collate(rows)), {}),
    "a dropped row": (net(nn.ReLU()), loader([*ROWS, *ROWS, ROWS[0]], drop_last=True), {}),
    "batch norm": (net(nn.BatchNorm1d(8)), loader(), {}),
    "coupled rows": (net(Custom(lambda _, h: h - h.mean(0))), loader(), {}),
    "coupled behind zeros": (coupled_behind_zeros, loader(), {}),
    "small batches only": (lambda: torch.jit.script(net(Fussy())()), loader(), {}),
    "unfolded rows": (unfolding, loader(), {}),
    "many tokens": (pooling, loader(TensorDataset(torch.randint(4, (48, 1000)), Y)), {}),
    "many rows": (net(nn.GELU()), loader(TensorDataset(X.repeat(209, 1), Y.repeat(209))), {}),
    "recurrent": (recurrent, loader(), {}),
}


@pytest.mark.parametrize("case", KEPT)
def test_the_batches_are_kept(case, sampled):
    make, data, options = KEPT[case]
    assert sampled(make, data, **options).batch(0).rows == 16


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
@pytest.mark.parametrize("joins", [True, False])
def test_a_folder_ends_as_it_began(joins, activation, tmp_path, monkeypatch):
    def run(folder):
        return fit(net(activation()), loader(), folder=folder, **BRIEF).draws(X)

    with monkeypatch.context() as patch:
        if not joins:  # as releases did that kept a loader's batches
            patch.setattr(planning, "has_loose_rows", lambda _: False)
        whole = run(None)
        stopped(run, tmp_path, 120)
    assert run(tmp_path).equal(whole)
    assert run(tmp_path).equal(whole)  # once it is finished, too
