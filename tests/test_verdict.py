"""`diagnose(...).usable`, on posteriors whose draws we choose."""

import math

import pandas as pd
import pytest
import torch
from conftest import ROOT
from torch import nn
from torch.distributions import Bernoulli, Cauchy, Distribution, Gamma, Normal
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Batch, Posterior, fit
from ngld_nb.posterior.diagnosis import Diagnosis
from ngld_nb.posterior.usability import assess
from ngld_nb.studies import usability

X = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
F = 2 * X[:, :1]
Y = F + 0.5 * torch.randn(200, 1, generator=torch.Generator().manual_seed(1))


def around(model, likelihood="gaussian", biases=None, noises=None, chains=4, draws=40):
    """Draws of `model` whose bias moves by `biases` `(chains, draws)`."""
    biases = 0.1 * torch.randn(chains, draws) if biases is None else biases
    noisy = likelihood in ("gaussian", "student", "robust")
    post, centre = Posterior(model, likelihood, noise_std=0.5 if noisy else None), model.bias.data
    signs = (-1) ** torch.arange(len(centre))
    for chain, row in enumerate(biases):
        for draw, bias in enumerate(row):
            model.bias.data = centre + signs * bias
            post.collect(chain, noise_std=None if noises is None else noises[draw])
    return post


def line(*slopes):
    """A layer with an output for each of `slopes`, on the first input."""
    model = nn.Linear(2, len(slopes or [2]))
    model.weight.data = torch.tensor([[slope, 0.0] for slope in slopes or [2.0]])
    model.bias.data.zero_()
    return model


def test_chains_that_have_not_converged_can_be_usable():
    biases = 0.1 * torch.randn(4, 40) + torch.tensor([[-0.1], [0.1], [-0.1], [0.1]])
    found = around(line(), biases=biases).diagnose(X, y=Y)
    assert found.usable and not found.ok and found.failed == () and found.longer is None
    assert str(found).startswith("Usable.") and found.verdict in str(found)


@pytest.mark.parametrize(("slope", "lead"), [(2.0, "Usable.\n"), (0.3, "Usable once it is calib")])
def test_the_first_words_say_if_a_classifier_needs_calibrating(slope, lead):
    labels = torch.bernoulli((2 * X[:, 0]).sigmoid())
    found = around(line(slope), "bernoulli").diagnose(X, y=labels)
    assert found.usable and str(found).startswith(lead)


def test_the_gap_is_the_distance_between_two_runs():
    def run():
        return around(line(), biases=0.15 * torch.randn(8, 1))

    runs = [run() for _ in range(200)]
    found = [post.predict(X[:1]) for post in runs]
    means, stds = (torch.cat([getattr(p, name) for p in found]) for name in ("mean", "std"))
    actual = 2 * means.var() / stds.square().mean()
    foretold = torch.tensor([post.diagnose(X[:1]).gap for post in runs]).square().mean()
    assert abs(foretold / actual - 1) < 4 * math.sqrt(2 / 200)


def test_chains_far_apart_are_not_repeatable():
    biases = 0.5 * torch.randn(3, 200) + torch.tensor([[-1.0], [0.0], [1.0]])
    found = around(line(), biases=biases).diagnose(X)
    assert found.failed == ("repeatable",) and not found.usable and found.longer > 2
    assert str(found).startswith(f"Not usable yet. Run about {found.longer} times as long.")


def test_chains_that_drift_together_are_not_repeatable():
    biases = 0.5 * torch.randn(4, 40) + torch.linspace(-1.5, 1.5, 40)
    assert "repeatable" in around(line(), biases=biases).diagnose(X).failed


@pytest.mark.parametrize(("ends", "words"), [((1, 0.5), "sharpening"), ((0.5, 1), "widening")])
def test_a_noise_that_still_changes_has_not_settled(ends, words):
    found = around(line(), noises=torch.linspace(*ends, 40)).diagnose(X, y=Y)
    assert found.failed == ("settled",) and words in found.advice and found.longer > 1


def test_a_classifier_that_still_gains_confidence_has_not_settled():
    biases = torch.linspace(0.2, 1, 40) + 0.3 * torch.randn(4, 40)
    assert "settled" in around(line(0.0, 0.0), "categorical", biases).diagnose(X).failed


@pytest.mark.parametrize("stuck", [[0], [0, 1, 2, 3]])
def test_running_longer_does_not_help_a_chain_that_stands_still(stuck):
    biases = 0.1 * torch.randn(4, 40)
    biases[stuck] = 0.0
    found = around(line(), biases=biases).diagnose(X, y=Y)
    assert found.failed == ("moving",) and found.longer is None
    assert "longer is unlikely to help" in found.advice


def test_chains_that_creep_from_one_start_are_not_moving():
    found = around(line(), biases=1e-4 * torch.randn(4, 100).cumsum(1)).diagnose(X, y=Y)
    assert found.failed == ("moving",) and found.longer > 1


CASES = {
    "gaussian": ((2.0,), Y),
    "student": ((2.0,), Y),
    "heteroscedastic": ((2.0, 0.0), Y),
    "robust": ((2.0, 0.0), Y),
    "poisson": ((1.0,), X[:, 0].exp().round()),
    "categorical": ((0.0, 4.0), X[:, 0] > 0),
    "bernoulli": ((4.0, -4.0), torch.stack([X[:, 0] > 0, X[:, 0] < 0], 1)),
    (lambda f: Cauchy(f, 0.5)): ((2.0,), Y),
    (lambda f: Gamma(5.0, 5 / f.exp())): ((2.0,), Y.exp()),
}


@pytest.mark.parametrize("likelihood", CASES)
def test_every_likelihood_tells_targets_from_shuffled_ones(likelihood):
    slopes, y = CASES[likelihood]
    post = around(line(*slopes), likelihood)
    found, shuffled = post.diagnose(X, y=y), post.diagnose(X, y=y[torch.randperm(200)])
    assert found.usable and found.gain > 0.2 and 0 < found.gap < 0.1
    assert shuffled.failed == ("learnt",) and shuffled.longer is None


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_the_gain_is_that_on_the_best_constant_in_any_units(unit):
    y = unit * Y.double()
    biases = 0.1 * unit * torch.randn(4, 40)
    post = around(line(2.0 * unit).double(), biases=biases, noises=[0.5 * unit] * 40)
    constant = torch.distributions.Normal(y.mean(), y.std(correction=0)).log_prob(y).mean()
    gain = float(post.predict(X).log_prob(y).mean() - constant)
    assert post.diagnose(X, y=y).gain == pytest.approx(gain, abs=1e-4)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_pixels(likelihood):
    images, model = torch.randn(12, 1, 40, 40), nn.Conv2d(1, 2, 1)
    model.weight.data, model.bias.data = torch.tensor([-4.0, 4.0]).view(2, 1, 1, 1), torch.zeros(2)
    y = model(images).detach() + 0.5 * torch.randn(12, 2, 40, 40)
    if likelihood == "categorical":
        y = y.argmax(1)
        y[0], y[:, :5] = -100, -100
    post = around(model, likelihood, draws=10)
    assert post.diagnose(DataLoader(TensorDataset(images, y))).usable
    assert post.diagnose(images, y=y.flip(0)).failed == ("learnt",)


def test_targets_come_with_the_inputs_or_beside_them():
    post, data = around(line(), draws=10), TensorDataset(X, Y)
    expected = post.diagnose(X, y=Y).gain
    for x, y in [
        (data, None),
        (DataLoader(data, 64), None),
        (Batch(X, Y), None),
        (Batch(X), Y),
        (DataLoader(X, 64), Y),
        (TensorDataset(X, -Y), Y),
        (pd.DataFrame(X), pd.Series(Y[:, 0])),
    ]:
        assert post.diagnose(x, 50, y=y).gain == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        (X, torch.zeros(199), "200 rows but y has 199"),
        (X.repeat(10, 1), (X[:, 0] > 0).repeat(11), "2,000 rows but y has 2,200"),
        (DataLoader(X, 64), torch.zeros(199), "more rows than y"),
        (Batch(X), torch.zeros(201), "200 rows but y has 201"),
        (X, torch.zeros(200, 2), "one-hot"),
        (X, torch.zeros(200, 3), "shape"),
        (X, torch.full([200], 2), "the label 2"),
        (X, Y[:, 0], "class indices"),
        (X, torch.full([200], math.nan), "y has nothing but NaN in row 0"),
        (X, ["cat"] * 200, "Encode any text"),
    ],
)
def test_a_wrong_y_is_refused(x, y, words):
    with pytest.raises(ValueError, match=words):
        around(line(0.0, 4.0), "categorical", draws=2).diagnose(x, y=y)


def test_placeholders_in_a_dataset_are_passed_over():
    post = around(line(0.0, 4.0), "categorical")
    found = post.diagnose(TensorDataset(X, torch.full([200], -1)))
    assert found.usable and found.gain is None and "targets in x were not used" in found.advice


def test_it_reads_few_rows_unless_they_show_no_gain():
    post, rows = around(line(0.0, 9.0), "categorical", chains=2, draws=1), []
    post.model.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    x = torch.randn(100_000, 2)
    y = x[:, 0] > 0
    assert post.diagnose(x, y=y).usable and sum(rows) < 2 * 2100
    order = y[:4000].argsort()  # the first 1,000 rows are all of one class
    assert post.diagnose(x[order], y=y[order]).usable
    rows.clear()
    assert not post.diagnose(x, y=~y).usable and 2 * 50_000 < sum(rows) < 2 * 52_000


@pytest.mark.parametrize(
    ("chains", "draws", "usable", "words"),
    [
        (4, 40, True, "Not checked: whether it has learnt"),
        (1, 40, True, "Not checked: whether another start"),
        (5, 1, True, "Not checked: whether the run has settled"),
        (1, 3, False, "too few samples"),
    ],
)
def test_it_says_what_it_could_not_check(chains, draws, usable, words):
    found = around(line(), chains=chains, draws=draws).diagnose(X)
    assert found.usable is usable and words in found.advice


def fitted(y, **options):
    options = {"likelihood": "gaussian", "steps": 400, "progress": False} | options
    return fit(lambda: nn.Linear(2, 1), (X, y), **options)


def test_without_y_a_loaded_posterior_knows_what_fit_found(tmp_path):
    with pytest.warns(UserWarning, match="ignoring the inputs"):
        fitted(Y[torch.randperm(200)]).save(tmp_path / "shuffled.pt")
    fitted(Y).save(tmp_path / "real.pt")
    shuffled, real = (
        Posterior.load(tmp_path / name, nn.Linear(2, 1)).diagnose(X)
        for name in ("shuffled.pt", "real.pt")
    )
    assert shuffled.failed == ("learnt",)
    assert real.usable and "fit found that it beats a constant" in real.advice


def test_an_ensemble_can_be_usable_and_one_network_cannot():
    several, one = (fitted(Y, method="map", chains=n).diagnose(X, y=Y) for n in (4, 1))
    assert several.usable and not several.ok and math.isnan(several.rhat)
    assert one.failed == ("repeatable",) and one.longer is None and "chains=" in one.advice


def test_the_reports_counts_are_those_of_its_runs():
    folder = ROOT / "papers/verdict"
    page = (folder / "README.md").read_text("utf-8")
    for kind, counts in usability.errors(pd.read_csv(folder / "runs.csv")).iterrows():
        assert f"| {kind} | {' | '.join(map(str, counts))} |" in page


@pytest.mark.parametrize(("kind", "cure"), [("mcmc", "as long"), ("gaussian", "as many samples")])
def test_independent_draws_are_told_to_be_more_and_not_longer(kind, cure):
    draws = torch.randn(4, 30, 5) + 10 * torch.randn(4, 1, 5)
    run = {"kind": kind, "warnings": [], "finished": True}
    assert cure in assess(Diagnosis(False, ""), draws, run=run).advice.splitlines()[0]


class Hurdle(Distribution):
    """Mostly zero, and otherwise Gaussian. It states neither a mean nor a variance."""

    arg_constraints = {}

    def __init__(self, f):
        self.is_there, self.size = Bernoulli(logits=f[:, 0] - 2), Normal(5 + f[:, 0], 1.0)
        super().__init__(f.shape[:1])

    def log_prob(self, y):
        return self.is_there.log_prob((y != 0).to(y)) + (y != 0) * self.size.log_prob(y)

    def sample(self, shape=()):
        return self.is_there.sample(shape) * self.size.sample(shape)


@pytest.mark.parametrize("seed", range(3))
def test_a_point_mass_is_not_taken_for_a_drift(seed):
    torch.manual_seed(seed)
    assert abs(around(line(), Hurdle).diagnose(X).drift) < 0.05


def test_a_drift_is_still_seen_beside_a_point_mass():
    biases = torch.linspace(-2, 2, 40) + 0.1 * torch.randn(4, 40)
    assert "settled" in around(line(), Hurdle, biases).diagnose(X).failed


def test_a_few_rows_that_undo_all_the_gain_are_pointed_out():
    post, y = around(line(0.5)), 0.5 * X[:, :1]
    x = X.clone()
    x[17] = 1000
    assert "row 17 loses" in post.diagnose(x, y=y).advice
    assert "their rows match" in post.diagnose(X, y=-y).advice


@pytest.mark.parametrize(
    ("noise", "words"), [(0.5, None), (0.9, "too narrow"), (0.02, "far too wide")]
)
def test_intervals_that_are_far_off_get_a_note(noise, words):
    found = around(line()).diagnose(X, y=F + noise * torch.randn_like(F), batch_size=64)
    assert found.usable and found.advice.startswith("Usable.") == (words is None)
    assert (words or "Usable.") in found.advice


def test_missing_targets_are_not_counted_as_misses():
    y = torch.cat([Y, Y], 1)
    y[::2, 1] = torch.nan
    assert "intervals" not in around(line(2.0, 2.0)).diagnose(X, y=y).advice


@pytest.mark.parametrize(("slope", "is_idle"), [(0.0, True), (0.4, False)])
def test_a_target_that_was_not_learnt_is_named(slope, is_idle):
    y = torch.cat([Y, 0.4 * X[:, :1] + 0.3 * torch.randn_like(Y)], 1)
    found = around(line(2.0, slope)).diagnose(X, y=y, batch_size=64)
    assert found.usable and ("column 1 of y" in found.advice) == is_idle


def test_targets_of_several_lengths_are_diagnosed():
    model = nn.Sequential(nn.Unflatten(1, (-1, 1)), nn.Linear(1, 1), nn.Flatten())
    post = Posterior(model, "gaussian", noise_std=1.0)
    post.collect()
    batches = [(X[:100], X[:100]), (X[100:, :1], X[100:, :1])]
    assert post.diagnose(DataLoader(batches, batch_size=None)).gain is not None


def test_censored_targets_get_no_note_on_their_intervals():
    class Floored(Normal):
        def log_prob(self, y):
            return super().log_prob(y).where(y > 0, self.cdf(0 * y).clamp(min=1e-9).log())

    found = around(line(), lambda f: Floored(f, 0.5)).diagnose(X, y=Y.clamp(min=0))
    assert "intervals" not in found.advice
