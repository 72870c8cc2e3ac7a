"""Rows that are only scored may come in a loader that shuffles."""

from functools import cache

import pytest
import torch
from helpers import QUICK, X, Y, mlp, quick
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, TensorDataset

from ngld_nb import Posterior, compare

ROWS = TensorDataset(X[:150], Y[:150])
LOADERS = {
    "shuffles": lambda: DataLoader(ROWS, 32, shuffle=True),
    "drops": lambda: DataLoader(ROWS, 32, drop_last=True),
    "subset": lambda: DataLoader(TensorDataset(X, Y), 32, sampler=SubsetRandomSampler(range(150))),
}


@cache
def fitted():
    return quick(mlp, (X[150:], Y[150:]))


def results(post, *data):
    return [
        post.thinned(10).calibrate(*data),
        post.conformal(*data).threshold,
        post.to_arviz(*data)["log_likelihood"]["y"].values,
    ]


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_it_gives_what_its_rows_give_in_order(loader):
    post = fitted()
    torch.testing.assert_close(results(post, loader()), results(post, *ROWS.tensors))
    assert post.diagnose(loader()).gain == pytest.approx(post.diagnose(ROWS).gain, rel=1e-4)


def test_compare_takes_it_for_the_test_rows_and_the_unfamiliar_ones():
    def table(shuffle):
        test, ood = DataLoader(ROWS, 32, shuffle), DataLoader(5 * X, 32, shuffle)
        found = compare(mlp, (X[150:], Y[150:]), test=test, ood=ood, methods="langevin", **QUICK)
        return found.drop(columns="seconds")

    assert table(shuffle=True).equals(table(shuffle=False))


def test_it_is_refused_with_targets_of_their_own_or_if_it_repeats_rows():
    repeating = DataLoader(ROWS, 32, sampler=RandomSampler(ROWS, replacement=True))
    for loader, y in [(LOADERS["shuffles"](), Y[:150]), (repeating, None)]:
        with pytest.raises(ValueError, match="shuffle=False"):
            fitted().conformal(loader, y)
        with pytest.raises(ValueError, match="shuffle=False"):
            fitted().diagnose(loader, y=y)


def test_arviz_takes_rows_in_bfloat16():
    post = Posterior(nn.Linear(4, 1).bfloat16(), "gaussian", noise_std=1.0)
    post.collect()
    x = X.bfloat16()
    observed = post.to_arviz(x, x[:, 0])["observed_data"]["y"].values
    assert observed.ravel().tolist() == x[:, 0].tolist()
