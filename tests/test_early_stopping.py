"""The methods that train with Adam stop neither too late nor too soon, and say what they doubt."""

import pytest
import torch
from helpers import stopped
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ngld_nb import fit
from ngld_nb.methods import descent
from ngld_nb.posterior.resuming import call_in
from ngld_nb.target import assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.starts import Maker

QUIET = {"method": "ensemble", "chains": 1, "progress": False}


def mlp(inputs, outputs, activation=nn.ReLU):
    hidden = nn.Linear(inputs, 32), activation(), nn.Linear(32, 32), activation()
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


class Numbered(Dataset):
    """Each target is its row's number, and each input has 1 to 4 positions."""

    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return 200

    def __getitem__(self, row):
        return torch.ones(1 + row // 50, 2) + self.noise * torch.randn(2), torch.tensor(float(row))


class Pooled(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum(1)


def padded(items):
    inputs, targets = zip(*items, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.stack(targets)


class Iterating(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def target_of(loader):
    maker, law = Maker(lambda: Pooled(2, 1), None, 0), likelihood_of("gaussian")
    options = {"chains": 1, "batch_size": None, "standardise": False, "prior_std": 1.0}
    return assemble(maker, loader, law, hold_out=True, **options).target


def rows_in(batches):
    return [int(row) for batch in batches for row in batch.y]


BY_LENGTH = [list(range(start, start + 25)) for start in range(0, 200, 25)]
LOADERS = {
    "padded": lambda: DataLoader(Numbered(), 25, shuffle=True, collate_fn=padded),
    "augmented": lambda: DataLoader(Numbered(0.1), 25, shuffle=True, collate_fn=padded),
    "by length": lambda: DataLoader(Numbered(), batch_sampler=BY_LENGTH),
    "own generator": lambda: DataLoader(
        Numbered(), 25, shuffle=True, collate_fn=padded, generator=torch.Generator()
    ),
}


@pytest.mark.filterwarnings("ignore:The batches differ")
@pytest.mark.parametrize("name", LOADERS)
def test_no_epoch_trains_on_a_held_row_and_no_batch_is_cut(name):
    target = target_of(LOADERS[name]())
    held = rows_in(target.validation.everything())
    assert len(held) == 50 and held == rows_in(target.validation.everything())
    assert {batch.rows for batch in target.validation.everything()} == {25}
    for seed in range(3):
        assert sorted(held + rows_in(target.data.epoch(seed))) == list(range(200))
        assert {batch.rows for batch in target.data.epoch(seed)} == {25}


def test_dropped_rows_still_count():
    target = target_of(DataLoader(Numbered(), 60, True, collate_fn=padded, drop_last=True))
    held = set(rows_in(target.validation.everything()))
    assert len(held) == 60 and target.data.weight * 60 == pytest.approx(140)
    epochs = [list(target.data.epoch(seed)) for seed in range(20)]
    assert all([batch.rows for batch in epoch] == [60, 60] for epoch in epochs)
    assert set(rows_in(sum(epochs, []))) == set(range(200)) - held


class Stream(IterableDataset):
    def __iter__(self):
        return (Numbered()[row] for row in torch.randperm(200).tolist())


class Grouping:
    def __iter__(self):
        return iter(torch.randperm(200).view(8, 25).tolist())


@pytest.mark.parametrize(
    "loader",
    [
        Iterating(Numbered(), 25, shuffle=True, collate_fn=padded),
        DataLoader(Numbered(), batch_sampler=Grouping(), collate_fn=padded),
        DataLoader(Stream(), 25, collate_fn=padded),
        DataLoader(Numbered(), 100, shuffle=True, collate_fn=padded),
        DataLoader(Numbered(), 199, shuffle=True, collate_fn=padded),
    ],
    ids=["its own iteration", "its own groups", "a stream", "large batches", "one row to spare"],
)
def test_other_loaders_are_left_whole(loader):
    assert target_of(loader).validation is None


def noisy_loader():
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(1300, 10, generator=generator), torch.randn(1300, generator=generator)
    y = x[:, 0] + x[:, 1] + noise
    loader = DataLoader(range(300), 64, shuffle=True, collate_fn=lambda rows: (x[rows], y[rows]))
    return loader, x[300:], y[300:]


def test_a_collate_function_does_not_let_the_network_memorise():
    loader, x, y = noisy_loader()
    post = fit(lambda: mlp(10, 1), loader, likelihood="gaussian", steps=1000, **QUIET)
    assert post.predict(x).report(y)["nll"] < 1.8  # the truth's is 1.42


@pytest.mark.filterwarnings("ignore:With .* optimised weights")
def test_a_run_that_began_on_all_of_a_loaders_rows_goes_on_with_them(tmp_path, monkeypatch):
    loader, x, _ = noisy_loader()

    def run(folder):
        options = {"likelihood": "gaussian", "steps": 200, "folder": folder}
        return fit(lambda: mlp(10, 1), loader, **options, **QUIET)

    with monkeypatch.context() as earlier:
        earlier.setattr("ngld_nb.target.holdout.can_split", lambda _: False)
        whole = run(None)
        stopped(run, tmp_path / "all", 50, descent.Descent)
    assert run(tmp_path / "all").draws(x).equal(whole.draws(x))

    stopped(run, tmp_path / "split", 50, descent.Descent)
    assert call_in(tmp_path / "split")["validation"] != call_in(tmp_path / "all")["validation"]
    assert run(tmp_path / "split").draws(x).equal(run(None).draws(x))


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
def test_training_goes_on_across_a_plateau(monkeypatch):
    x = torch.rand(1000, 1)
    y = (50 * x).sin() + 0.1 * torch.randn(1000, 1)

    def error():
        options = {"likelihood": "gaussian", "steps": 2000} | QUIET
        post = fit(lambda: mlp(1, 1, nn.Tanh), (x[:500], y[:500]), **options)
        return post.predict(x[500:]).report(y[500:])["rmse"]

    assert error() < 0.6
    monkeypatch.setattr(descent, "PLATEAU", -float("inf"))
    assert error() > 0.65  # a constant's is 0.71


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
@pytest.mark.parametrize(("trained", "least", "most"), [(True, 0, 1000), (False, 1000, 2000)])
def test_with_nothing_to_learn_training_still_stops(trained, least, most, monkeypatch):
    steps, advance = [], descent.Descent.advance

    def counted(method, state):
        steps.append(state["step"] + method.stride)
        return advance(method, state)

    monkeypatch.setattr(descent.Descent, "advance", counted)
    model = nn.Linear(10, 2) if trained else lambda: mlp(10, 2)
    fit(model, (torch.randn(400, 10), torch.randint(2, (400,))), **QUIET)
    assert least <= max(steps) < most


def test_few_rare_labels_are_named_as_the_cause_of_doubt():
    x = torch.randn(400, 6)
    y = (x[:, 0] > 2).long()
    with pytest.warns(UserWarning, match="40 validation rows have too few of the rarer labels"):
        post = fit(lambda: mlp(6, 2), (x, y), steps=300, **QUIET)
    assert "Not checked: whether it has learnt" in post.diagnose(x).advice


def test_a_vague_prior_does_not_set_a_networks_learning_rate():
    x = torch.randn(900, 6)
    y = (x[:, 0] * x[:, 1] > 0).long()
    train, held_out, test = zip(x.split(300), y.split(300), strict=True)

    def nll(prior):
        post = fit(lambda: mlp(6, 2), train, validation=held_out, prior=prior, steps=300, **QUIET)
        return post.predict(test[0]).report(test[1])["nll"]

    assert nll(1000) < nll(None) + 0.1


def test_a_wide_prior_lets_a_line_reach_large_weights():
    x = torch.randn(100, 1)
    options = {"likelihood": "gaussian", "standardise": False, "prior": 1000, "steps": 1000}
    post = fit(lambda: nn.Linear(1, 1), (x, 2000 * x + torch.randn(100, 1)), **options | QUIET)
    assert post.model.weight.item() == pytest.approx(2000, abs=5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_trained_classifier_that_is_left_far_too_unsure_is_warned_of():
    y = torch.arange(600) % 3
    x = 4 * nn.functional.one_hot(y) + torch.randn(600, 3)

    def fitted(size, **options):
        model = nn.Linear(3, 3, bias=False)
        model.weight.data = size * torch.eye(3)
        options |= {"method": "laplace", "steps": 0, "progress": False}
        return fit(model, (x[:300], y[:300]), **options)

    with pytest.warns(UserWarning, match="right on (9.|100)% .* far too unsure"):
        fitted(0.2)
    assert fitted(0.2, validation=(x[300:], y[300:])).sharpness > 2
    assert fitted(2.0).sharpness == fitted(0.2, calibrate=False).sharpness == 1


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
def test_one_targets_outlier_does_not_widen_the_others():
    x = torch.randn(400, 3)
    y = x + 0.1 * torch.randn(400, 3)
    y[-1, 2] = 30
    options = {"likelihood": "gaussian", "steps": 600, "validation": (x[300:], y[300:])}
    post = fit(lambda: nn.Linear(3, 3), (x[:300], y[:300]), **options, **QUIET)
    first, second, third = post.predict(x).std.mean(0).tolist()
    assert [first, second] == pytest.approx([0.1, 0.1], abs=0.03) and third > 2
