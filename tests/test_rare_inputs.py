"""On batches, a category with few rows keeps its exact posterior."""

import pytest
import torch
from helpers import Custom, assert_resumes, at_step, draw
from torch import nn

from ngld_nb import fit
from ngld_nb.methods import rare_inputs

KINDS = 110
CATEGORY = torch.cat([torch.arange(900) % 10, 10 + torch.arange(100)])
Y = draw(KINDS, 1, seed=0)[CATEGORY] + 0.3 * draw(1000, 1, seed=1)
EVERY = torch.arange(KINDS)
ONE_HOT = torch.eye(KINDS)
PRECISION = CATEGORY.bincount() / 0.3**2 + 1
MEAN = torch.zeros(KINDS).index_add(0, CATEGORY, Y[:, 0]) / 0.3**2 / PRECISION


def indexed():
    return Custom(lambda m, i: m.effect[i, None], effect=nn.Parameter(torch.randn(KINDS)))


FORMS = {
    "embedding": (lambda: nn.Embedding(KINDS, 1), EVERY),
    "indexed": (indexed, EVERY),
    "one-hot": (lambda: nn.Linear(KINDS, 1, bias=False), ONE_HOT),
}


def effects(form, **options):
    make_model, codes = FORMS[form]
    usual = {"prior": 1.0, "batch_size": 50, "steps": 2000, "standardise": False, "progress": False}
    post = fit(
        make_model,
        (codes[CATEGORY], Y),
        likelihood=lambda f: torch.distributions.Normal(f, 0.3),
        **usual | options,
    )
    return post.draws(codes)[..., 0]


def rare_distance(form):
    """In exact widths, so 1 for the exact posterior."""
    z = (effects(form) - MEAN) * PRECISION.sqrt()
    return z[..., 10:].square().mean().sqrt()


@pytest.mark.parametrize("form", FORMS)
def test_a_category_with_one_row_has_its_exact_spread(form):
    assert abs(rare_distance(form) - 1) < 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_check_fails_without_the_bound(monkeypatch):
    monkeypatch.setattr(rare_inputs, "RARE", 0)
    assert rare_distance("embedding") > 3


def test_one_hot_columns_beside_correlated_ones_under_the_shaped_prior():
    causes = draw(1000, 3, seed=2)
    measured = causes @ draw(3, 60, seed=3) + 0.3 * draw(1000, 60, seed=4)
    x, y = torch.cat([measured, ONE_HOT[CATEGORY]], 1), Y + 3 * causes.sum(1, keepdim=True)
    options = {"likelihood": "gaussian", "batch_size": 50, "steps": 2000, "progress": False}
    post = fit(lambda: nn.Linear(x.shape[1], 1), (x, y), **options)
    assert post.run["shaped"]
    assert post.predict(x[:1]).noise_std.max() < 0.6  # the truth is about 0.35


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_constant_columns_change_nothing(monkeypatch):
    x = torch.cat([draw(400, 3, seed=0), torch.ones(400, 1)], 1)
    options = {"likelihood": "gaussian", "batch_size": 40, "steps": 200, "progress": False}

    def sampled():
        return fit(lambda: nn.Linear(4, 1), (x, x.sum(1)), **options).draws(x)

    looked = sampled()
    monkeypatch.setattr(rare_inputs, "rare_shares", lambda *_: {})
    assert torch.equal(looked, sampled())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stopped_run_ends_with_the_same_bits(tmp_path):
    def short(**options):
        return effects("embedding", steps=400, chains=2, **options)

    assert_resumes(short, tmp_path, stops=at_step(50))
