"""What `fit` rescales and what it leaves alone, and programs that rely on either."""

import pandas as pd
import pytest
import torch
from helpers import Custom, X, Y, accuracy, mlp, quick, stopped, two_inputs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CODES = torch.arange(200)[:, None] % 3


@pytest.mark.parametrize("own", [lambda x: (x - 50_000) / 1000, lambda x: 50 * (x / 50_000).log()])
def test_a_model_with_codes_that_scales_its_own_columns_gets_them_raw(own):
    def both(m, x):
        return m.net(torch.cat([m.embed(x[:, 0].long()), own(x[:, 1:])], 1))

    x = torch.cat([CODES, 50_000 + 1000 * X], 1)
    post = quick(lambda: Custom(both, embed=nn.Embedding(3, 2), net=mlp(6)), (x, Y))
    assert accuracy(post, x) > 0.95


def test_an_unused_column_is_no_code():
    x = 1e-4 * X + 1
    post = quick(lambda: Custom(lambda m, x: m.net(x[:, :2]), net=mlp(2)), (x, Y))
    assert accuracy(post, x) > 0.95


def with_a_constant_column(forward, table=X, **options):
    x = torch.cat([table, torch.full([200, 1], 2.0)], 1)
    return quick(lambda: Custom(forward, embed=nn.Embedding(3, 1), net=mlp()), (x, Y), **options), x


def ignoring_it(m, x):
    return m.net(x[:, :4])


def test_nor_is_an_unused_column_that_is_constant():
    assert accuracy(*with_a_constant_column(ignoring_it, 1e-4 * X + 1)) > 0.95


@pytest.mark.parametrize(
    "read", [lambda m, c: m.embed(c.long()), lambda m, c: (c[:, None] > 50).float()]
)
def test_a_code_that_is_constant_is_still_left_as_it_is(read):
    post, _ = with_a_constant_column(lambda m, x: m.net(x[:, :4]) * (1 + read(m, x[:, 4])))
    assert post._samples.header.units.x_mean[4] == 0


def test_a_run_that_took_that_column_for_a_code_goes_on_so(tmp_path, monkeypatch):
    def run(folder):
        post, x = with_a_constant_column(ignoring_it, folder=folder, steps=200)
        return post.draws(x)

    with monkeypatch.context() as patch:
        patch.setattr("ngld_nb.target.preparation.code_columns", lambda _, x, numeric: ~numeric)
        whole = run(None)
        stopped(run, tmp_path, 20)
    assert run(tmp_path).equal(whole) and not run(None).equal(whole)


def test_going_on_from_a_model_that_was_fitted_in_other_units_is_pointed_out():
    quick(quick(mlp, (X, Y)).model, (X, Y))
    with pytest.warns(UserWarning) as heard:
        quick(quick(mlp, (10 + X, Y)).model, (10 + X, Y))
    assert "comes from a fit that standardised" in str(heard[0].message)


def test_large_inputs_out_of_reach_are_pointed_out():
    with pytest.warns(UserWarning, match="far larger than 1"):
        quick(two_inputs, ((X[:, :1], 100 + X[:, 1:]), (X[:, 0] > 0).long()))


def test_small_inputs_get_a_wider_prior():
    def make():
        return nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 2))

    assert accuracy(quick(make, (X / 1000, Y), standardise=False), X / 1000) > 0.95


def test_every_entry_of_a_large_target_has_its_own_noise():
    noise = torch.tensor([0.1, 100.0])
    y = X[:, :1, None] + noise * torch.randn(200, 24, 2)
    post = quick(lambda: nn.Linear(4, 48), (X, y), likelihood="gaussian", steps=600)
    torch.testing.assert_close(post.predict(X).std.mean((0, 1)), noise, rtol=0.1, atol=0)


def test_y_is_scaled_for_a_new_head_and_not_for_a_trained_one():
    backbone, y = (
        nn.Linear(4, 8).requires_grad_(False),
        3e5 + 1e4 * (X[:, 0] + 0.3 * torch.randn(200)),
    )
    options = {"likelihood": "gaussian", "standardise": False, "chains": 1}
    post = quick(lambda: nn.Sequential(backbone, nn.Linear(8, 1)), (X, y), **options)
    assert post.predict(X).report(y)["rmse"] < 4000

    def trained():
        line = nn.Linear(4, 1)
        line.load_state_dict({"weight": 1e4 * torch.eye(1, 4), "bias": torch.tensor([3e5])})
        return line

    post = quick(trained, (X, y), **options)
    torch.testing.assert_close(post.model(X)[:, 0], post.predict(X).samples[-1])


def forecaster():
    """It predicts the change since the last input."""
    return Custom(lambda m, x: m.line((x - x[:, -1:])[..., 0]) + x[:, -1], line=nn.Linear(4, 1))


def wave(steps):
    """Its last value is a worse guess of the next than its mean is."""
    return (1.3 * torch.arange(steps)).sin() + 0.1 * torch.randn(steps)


def windows(series):
    """Four steps of one channel, and the next."""
    rows = series.unfold(0, 5, 1)
    return rows[:, :4, None], rows[:, 4]


@pytest.mark.parametrize("drift", [0, 0.5])
def test_a_model_that_adds_its_input_to_its_output_gets_y_as_it_is(drift):
    x, y = windows(100 + drift * torch.arange(200) + wave(200))
    post = quick(forecaster, (x, y), likelihood="gaussian")
    assert post.predict(x).report(y)["rmse"] < 0.25


def test_a_plain_model_on_sequences_still_gets_y_scaled():
    x, y = X[..., None], 0.5 + 0.01 * (X[:, 0] + 0.1 * torch.randn(200))
    post = quick(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 1)), (x, y), likelihood="gaussian"
    )
    assert post.model(x).std().item() == pytest.approx(1, abs=0.1)


def test_a_model_that_adds_tiny_inputs_still_gets_y_scaled():
    def make():
        return Custom(lambda m, x: m.net(x[..., 0]) + x[:, -1], net=mlp(4, 1))

    x, y = windows(0.001 * wave(200))
    post = quick(make, (x, y), likelihood="gaussian", method="ensemble", steps=1000)
    assert post.predict(x).std.mean() < 0.25 * y.std()


def test_a_model_that_cannot_run_without_its_weights():
    def bumps(m, x):
        law = torch.distributions.Normal(0, m.widths.abs(), validate_args=True)
        return m.line(law.log_prob(x[..., 0]))

    def make():
        model = Custom(bumps, line=nn.Linear(4, 1))
        model.widths = nn.Parameter(2 + torch.rand(4))
        return model

    x, y = X[..., None], X[:, 0].square() + 0.3 * torch.randn(200)
    post = quick(make, (x, y), likelihood="gaussian", method="ensemble", steps=1000)
    assert post.predict(x).report(y)["rmse"] < 0.5


def test_a_run_that_began_with_y_scaled_goes_on_so(tmp_path, monkeypatch):
    x, y = windows(0.5 + wave(100))

    def run(folder, y=y):
        return quick(forecaster, (x, y), likelihood="gaussian", steps=200, folder=folder)

    with monkeypatch.context() as earlier:
        earlier.setattr("ngld_nb.target.rescaling.carries_inputs", lambda *_: False)
        whole = run(None)
        stopped(run, tmp_path, 20)
    with pytest.raises(ValueError, match="other data"):
        run(tmp_path, y + 1)
    assert run(tmp_path).draws(x).equal(whole.draws(x))
    assert not run(None).draws(x).equal(whole.draws(x))


def test_one_wild_target_does_not_widen_a_students_intervals():
    y = X[:, 0] + 0.1 * torch.randn(200)
    y[0] = 9999
    post = quick(lambda: nn.Linear(4, 1), (X, y), likelihood="student", steps=1000)
    assert post.predict(X[1:]).report(y[1:])["width"] < 0.55


def test_rows_in_a_tuple_are_one_input_and_one_column_needs_no_name():
    y = pd.DataFrame({"price": X[:, 0] + X[:, 1].sin()})
    post = quick(lambda: nn.Linear(4, 1), (tuple(X), y), likelihood="gaussian")
    assert post.predict(tuple(X)).report(y.rename(columns={"price": 0}))["rmse"] < 0.4
    post = Posterior(mlp())
    post.collect()
    assert post.predict(tuple(X)).probs.equal(post.predict(X).probs)


def test_a_loop_of_ones_own_reads_as_many_inputs_as_forward_takes():
    post = Posterior(nn.Bilinear(4, 4, 2))
    post.collect()
    found = post.predict(DataLoader(TensorDataset(X, X, Y), 50))
    torch.testing.assert_close(found.probs, post.predict((X, X)).probs)


def test_whole_quantities_become_floats_even_where_integers_would_run():
    def halve(m, x):
        return m.net(torch.empty_like(x).copy_(x / 2).float())

    post, x = Posterior(Custom(halve, net=mlp())), (3 * X).long()
    post.collect()
    assert post.predict(x).probs.equal(post.predict(x.float()).probs)


def test_a_bad_column_is_named():
    table = pd.DataFrame({"age": [1.0, 2.0], "town": ["Oslo", "Lima"]})
    with pytest.raises(ValueError, match="The column 'town' of x"):
        quick(lambda: mlp(2), (table, [0, 1]))
