"""Positions that start at zero get a prior under which they can be learnt."""

import pytest
import torch
from torch import nn

from ngld_nb import fit
from ngld_nb.target import added, assemble
from ngld_nb.target.likelihoods import likelihood_of
from ngld_nb.target.priors import VARIANCES
from ngld_nb.target.starts import Maker


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(10, 16)
        self.positions = nn.Parameter(torch.zeros(1, 6, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.layer(self.tokens(x) + self.positions[:, : x.shape[1]]).mean(1))


@pytest.mark.filterwarnings("ignore:This posterior predicts no better")
def test_a_transformer_learns_the_order_of_its_tokens(monkeypatch):
    x = torch.randint(10, (1000, 4))
    y = (x[:, 0] > x[:, 1]).long()

    def accuracy():
        post = fit(Encoder, (x[:600], y[:600]), chains=1, steps=400, samples=10, progress=False)
        return post.predict(x[600:]).report(y[600:])["accuracy"]

    assert accuracy() > 0.9
    monkeypatch.setattr(added, "SUMS", set())
    assert accuracy() < 0.7


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(4, 4))
        self.head = nn.Linear(4, 2)
        self.use = use

    def forward(self, x):
        return self.head(self.use(x, self.table)).mean(1)


def in_place(x, table):
    x += table
    return x


SMALL = 2 / 4 / 100


@pytest.mark.parametrize(
    ("use", "trained", "variance"),
    [
        (lambda x, table: table + x, False, 0.25),
        (in_place, False, 0.25),
        (lambda x, table: torch.cat([table[:1].repeat(len(x), 1, 1), x], dim=1), False, 0.25),
        (lambda x, table: (table + (-1e9 * torch.eye(4))).softmax(1) @ x, False, 1),
        (lambda x, table: (table + torch.eye(4).to_sparse()) @ x, False, 0.25),
        (lambda x, table: x @ table + x, False, SMALL),
        (lambda x, table: torch.vmap(lambda row: row + table)(x), False, SMALL),
        (lambda x, table: x + table, True, SMALL),
    ],
    ids=["added", "in place", "joined", "masked", "sparse", "multiplied", "in vmap", "trained"],
)
def test_the_variance_of_a_table(use, trained, variance):
    maker = Maker(Using(use) if trained else lambda: Using(use), None, 0)
    data = torch.full((40, 4, 4), 0.5), torch.arange(40) % 2
    problem = assemble(maker, data, likelihood_of("categorical"), chains=1, batch_size=None)
    names = [group.names for group in problem.target.prior.groups]
    assert problem.weights[VARIANCES][0, names.index(["table"])] == pytest.approx(variance)
