"""The estimators as scikit-learn's users meet them. The runs are short, so none is a benchmark."""

import pickle
import warnings
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from ngld_nb import Posterior
from ngld_nb.compiled import compiled
from ngld_nb.estimators import BayesianMLPClassifier, BayesianMLPRegressor, base
from ngld_nb.methods.langevin import Langevin
from ngld_nb.posterior import planning, records

# Runs this short are often told that they have learnt little.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = {"hidden_layer_sizes": 8, "chains": 2, "steps": 200, "random_state": 0}
KINDS = [BayesianMLPRegressor, BayesianMLPClassifier]
NAMES = np.array(["low", "middle", "high"])


def table(kind, rows=120):
    """The target follows the first column, and is far from standard: its noise is 2."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, 3))
    y = 100 + 20 * x[:, 0] + 2 * generator.normal(size=rows)
    if kind is BayesianMLPClassifier:
        return x, NAMES[np.digitize(y, [90, 110])]
    return x, y


def outputs(model, x):
    """All that a model predicts, with a row for each of `x`."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(x)
    return np.column_stack([*model.predict(x, return_std=True), model.predict_interval(x)])


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    x, y = table(request.param)
    return request.param(**SHORT).fit(x, y), x, y


@parametrize_with_checks([kind(8, chains=1, steps=100) for kind in KINDS])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_scikit_learns_check_of_column_names(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind(**SHORT))


# Among scikit-learn's tools


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_on_a_mixed_table_is_cross_validated(kind):
    x, y = table(kind)
    frame = pd.DataFrame({"load": x[:, 0], "age": x[:, 1], "site": np.where(x[:, 2] > 0, "a", "b")})
    frame.loc[::10, "age"] = np.nan
    columns = (SimpleImputer(), ["load", "age"]), (OneHotEncoder(), ["site"])
    pipeline = make_pipeline(make_column_transformer(*columns), kind(**SHORT))
    assert cross_val_score(pipeline, frame, y, cv=3, error_score="raise").min() > 0.75


def test_a_pipeline_passes_on_the_standard_deviation():
    x, y = table(BayesianMLPRegressor)
    pipeline = make_pipeline(SimpleImputer(), BayesianMLPRegressor(**SHORT)).fit(x, y)
    np.testing.assert_array_equal(
        pipeline.predict(x, return_std=True), pipeline[-1].predict(x, return_std=True)
    )


def test_a_search_finds_that_a_curve_needs_a_hidden_layer():
    x, _ = table(BayesianMLPRegressor)
    grid = {"hidden_layer_sizes": [(), (8,)]}
    search = GridSearchCV(BayesianMLPRegressor(**SHORT), grid, cv=2, error_score="raise")
    assert search.fit(x, x[:, 0] ** 2).best_params_ == {"hidden_layer_sizes": (8,)}


def test_a_clone_is_unfitted_and_repeats_the_fit(fitted):
    model, x, y = fitted
    twin = clone(model)
    with pytest.raises(NotFittedError):
        outputs(twin, x)
    np.testing.assert_array_equal(outputs(twin.fit(x, y), x), outputs(model, x))
    assert (outputs(twin.set_params(random_state=1).fit(x, y), x) != outputs(model, x)).any()


def test_pickle_and_joblib_keep_every_bit(fitted, tmp_path):
    model, x, _ = fitted
    joblib.dump(model, tmp_path / "model.joblib")
    for loaded in (pickle.loads(pickle.dumps(model)), joblib.load(tmp_path / "model.joblib")):
        np.testing.assert_array_equal(outputs(loaded, x), outputs(model, x))


@pytest.mark.parametrize("kind", KINDS)
def test_the_number_of_jobs_changes_no_bit(kind, monkeypatch):
    workers = []

    def spy(*arguments):
        target = compiled(*arguments)
        workers.append(target.workers)  # which only a compiled target has
        return target

    monkeypatch.setattr(planning, "compiled", spy)
    x, y = table(kind, rows=3000)  # enough work to be worth a thread
    one, two = (kind(chains=2, steps=400, random_state=0, n_jobs=n).fit(x, y) for n in (1, 2))
    assert workers == [1, 2]
    np.testing.assert_array_equal(outputs(one, x[:50]), outputs(two, x[:50]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_leaves_the_process_as_it_was(kind, capsys):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, torch.get_num_threads()

    before = state()
    kind(**SHORT, n_jobs=3).fit(*table(kind))
    assert state() == before
    assert "Sampling" not in capsys.readouterr().err
    kind(**SHORT, verbose=True).fit(*table(kind))
    assert "Sampling" in capsys.readouterr().err


# Tables and targets


def test_a_data_frame_gives_what_its_array_does(fitted):
    model, x, y = fitted
    frame = pd.DataFrame(x, columns=["c", "a", "b"], index=np.arange(len(x))[::-1])
    named = clone(model).fit(frame, pd.Series(y, frame.index))
    assert named.feature_names_in_.tolist() == ["c", "a", "b"]
    np.testing.assert_array_equal(outputs(named, frame), outputs(model, x))
    with pytest.raises(ValueError, match="same order"):
        outputs(named, frame[["a", "b", "c"]])


def test_a_rows_prediction_does_not_depend_on_the_others(fitted):
    model, x, _ = fitted
    many = np.tile(x, (35, 1))  # more than are predicted at once
    np.testing.assert_allclose(outputs(model, many)[-3:], outputs(model, x[-3:]), rtol=1e-6)


def test_the_posterior_takes_the_same_table(fitted):
    model, x, _ = fitted
    assert isinstance(model.posterior_, Posterior)
    expected = model.predict_proba(x) if hasattr(model, "classes_") else model.predict(x)
    found = model.posterior_.predict(x).mean.numpy()
    if hasattr(model, "classes_"):
        found = found**model.sharpness_ / (found**model.sharpness_).sum(1, keepdims=True)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "labels",
    [["no", "yes"], [False, True], [-5, 70], pd.Categorical(["no", "yes"], ["yes", "never", "no"])],
    ids=["names", "booleans", "numbers", "categories"],
)
def test_classes_keep_their_names(labels):
    x, _ = table(BayesianMLPClassifier)
    y = pd.Series(labels).iloc[(x[:, 0] > 0).astype(int)]
    model = BayesianMLPClassifier(**SHORT).fit(x, y)
    ends = [[-2, 0, 0], [2, 0, 0]]
    assert model.classes_.tolist() == model.predict(ends).tolist() == list(labels)
    assert model.predict_proba(ends).diagonal().min() > 0.8


def test_several_targets_keep_their_own_units():
    x, y = table(BayesianMLPRegressor)
    targets = np.c_[y, 1e-3 * (x[:, 1] + 0.1 * np.random.default_rng(1).normal(size=len(x)))]
    model = BayesianMLPRegressor(**SHORT | {"steps": 1000}).fit(x, targets)
    mean, std = model.predict(x, return_std=True)
    interval = model.predict_interval(x)
    assert mean.shape == std.shape == (120, 2) and interval.shape == (120, 2, 2)
    np.testing.assert_allclose(np.median(std, 0), [2, 1e-4], rtol=0.5)
    assert ((interval[..., 0] < targets) & (targets < interval[..., 1])).mean(0).min() > 0.85


def test_a_column_of_targets_stays_a_column():
    x, y = table(BayesianMLPRegressor)
    model = BayesianMLPRegressor(**SHORT).fit(x, y[:, None])
    assert model.predict(x).shape == (120, 1) and model.predict_interval(x).shape == (120, 1, 2)


def test_intervals_nest_around_the_mean():
    x, y = table(BayesianMLPRegressor)
    model = BayesianMLPRegressor(**SHORT).fit(x, y)
    narrow, wide = (model.predict_interval(x, level).T for level in (0.5, 0.99))
    assert (np.diff([wide[0], narrow[0], model.predict(x), narrow[1], wide[1]], axis=0) > 0).all()
    for level in (0, 1, 95, "most"):
        with pytest.raises(ValueError, match="level must be"):
            model.predict_interval(x, level)


# Bad input


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("hidden_layer_sizes", v) for v in (0, (8, -1), 2.5, "wide", [None], [[8, 8]], 10**6)),
        *(("chains", v) for v in (0, 1.5, "four")),
        *(("steps", v) for v in (99, -1, "long")),
        *(("n_jobs", v) for v in (0, 1.5, "all")),
        *(("random_state", v) for v in (-1, 0.5, "seed")),
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(kind, name, value):
    model = kind(**SHORT | {name: value})
    with pytest.raises(ValueError, match=f"^{name} must be"):
        model.fit(*table(kind))
    with pytest.raises(NotFittedError):
        model.predict([[0, 0, 0]])


def test_a_failed_fit_does_not_leave_the_last_posterior_under_new_columns(fitted):
    model, x, y = fitted
    model = pickle.loads(pickle.dumps(model)).set_params(steps=1)
    with pytest.raises(ValueError, match="steps"):
        model.fit(x[:, :2], y)
    with pytest.raises(NotFittedError):
        model.predict(x[:, :2])


@pytest.mark.parametrize(
    ("kind", "y", "words"),
    [
        (BayesianMLPClassifier, ["same"] * 4, "only one class, same"),
        (BayesianMLPClassifier, [0.1, 0.2, 0.3, 0.4], "continuous"),
        (BayesianMLPRegressor, ["a", "b", "a", "b"], "could not convert string"),
        (BayesianMLPRegressor, [1, 2, np.nan, 4], "NaN"),
        (BayesianMLPRegressor, [1, 2, None, 4], "NaN in row 2, and every row needs a target"),
        (BayesianMLPRegressor, [1, 2, 3], "inconsistent numbers of samples"),
    ],
)
def test_bad_targets_are_refused(kind, y, words):
    with pytest.raises(ValueError, match=words):
        kind(**SHORT).fit(np.eye(4), y)


def test_the_posterior_matches_columns_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=list("abc"))
    model = BayesianMLPRegressor(**SHORT).fit(frame, frame.a)
    found = model.posterior_.predict(frame[["c", "b", "a"]]).mean
    np.testing.assert_allclose(found, model.predict(frame), rtol=1e-6)


def dated():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60, unit="us")})
    return days, np.arange(60) / 6 + 0.1 * np.random.default_rng(0).normal(size=60)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_array", [False, True])
def test_a_date_means_the_same_in_any_unit(kind, is_array):
    days, y = dated()
    y = y if kind is BayesianMLPRegressor else y > 5
    forms = [days.astype(f"datetime64[{unit}]") for unit in ("us", "s", "ns")]
    forms = [form.to_numpy() for form in forms] if is_array else forms
    model = kind(**SHORT).fit(forms[0], y)
    assert model.score(forms[0], y) > 0.9
    for form in forms[1:]:
        np.testing.assert_array_equal(outputs(model, form), outputs(model, forms[0]))


def test_dates_in_any_zone_and_durations_stand_beside_numbers():
    days, y = dated()
    x = pd.DataFrame({"day": days.day.dt.tz_localize("UTC"), "age": days.day - days.day[0], "a": y})
    before = x.copy()
    model = BayesianMLPRegressor(**SHORT).fit(x, y)
    other = x.assign(day=x.day.dt.tz_convert("Asia/Tokyo"), age=x.age.dt.as_unit("s"))
    np.testing.assert_array_equal(model.predict(other), model.predict(x))
    assert x.equals(before)
    with pytest.raises(ValueError, match="NaN"):
        model.predict(x.assign(day=x.day.where(x.index > 0)))


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
def test_a_date_means_the_same_in_any_kind_of_table():
    days, y = dated()
    seconds = days.astype("datetime64[s]")
    forms = [
        pl.DataFrame({"day": days.day.to_numpy().astype("datetime64[D]")}),
        pl.DataFrame({"day": days.day.to_numpy().astype("datetime64[ms]")}),
        list(seconds.to_numpy()),
        seconds.astype("category"),
        days,
    ]
    model = BayesianMLPRegressor(**SHORT).fit(forms[0], y)
    assert model.score(forms[0], y) > 0.9
    for form in forms[1:]:
        np.testing.assert_allclose(model.predict(form), model.predict(forms[0]), atol=1e-9)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
def test_dates_and_durations_may_be_objects():
    days, y = dated()
    x = days.assign(age=days.day - days.day[0], a=np.arange(60) % 3)
    forms = [
        x.assign(day=x.day.dt.date),
        x.assign(day=x.day.dt.to_period("D")),
        x.assign(day=x.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").astype(object)),
        x.to_numpy(),
        [[day.date(), age.to_pytimedelta(), a] for day, age, a in x.itertuples(index=False)],
        np.array([[day.to_numpy(), age.to_numpy(), a] for day, age, a in x.to_numpy()], object),
    ]
    expected = BayesianMLPRegressor(**SHORT).fit(x, y)
    for form in forms:
        np.testing.assert_allclose(expected.predict(form), expected.predict(x), atol=1e-9)
    model = BayesianMLPRegressor(**SHORT).fit(forms[0], y)
    assert model.score(x, y) > 0.9
    with pytest.raises(ValueError, match="NaN"):
        model.predict(forms[0].assign(day=[None, *forms[0].day[1:]]))


def test_numbers_stand_for_the_training_tables_ticks_and_an_older_pickle_counts_those():
    days, y = dated()
    model = BayesianMLPRegressor(**SHORT).fit(days, y)
    expected = model.predict(days)
    np.testing.assert_array_equal(model.predict(days.astype("int64")), expected)
    del model._ticks
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(days), expected)


def warned(words, call):
    with warnings.catch_warnings(record=True, action="always") as raised:
        call()
    return any(words in str(warning.message) for warning in raised)


def test_dates_whose_unit_is_unknown_are_pointed_out():
    days, y = dated()
    on_numbers = BayesianMLPRegressor(**SHORT).fit(days.astype("int64"), y)
    on_dates = BayesianMLPRegressor(**SHORT).fit(days, y)
    assert warned("held numbers in training", lambda: on_numbers.predict(days))
    assert not warned("held numbers in training", lambda: on_dates.predict(days))
    frame = pl.DataFrame({"day": days.day.to_numpy(), "a": y})
    model = BayesianMLPRegressor(**SHORT).fit(frame, y)
    assert warned("column 'day' of x is a Datetime", lambda: model.posterior_.predict(frame))
    assert not warned("column 'day'", lambda: model.predict(frame))


@pytest.mark.parametrize("cause", ["noise", "growth", "a hinge"])
def test_a_long_tail_is_pointed_out_unless_the_inputs_explain_it(cause):
    generator = np.random.default_rng(0)
    x, noise = generator.normal(size=(200, 2)), generator.normal(size=200)
    cost = {
        "noise": np.exp(noise),
        "growth": np.exp(x[:, 0] + noise / 20),
        "a hinge": (x[:, 0] - 0.7).clip(min=0),
    }[cause]
    y = np.c_[x[:, 1] + noise, cost]
    assert pd.Series(cost).skew() > 2
    model = BayesianMLPRegressor(steps=2000, random_state=0)
    assert warned("long upper tail", lambda: model.fit(x, y)) == (cause == "noise")


# Sparse tables and text


@pytest.mark.parametrize("kind", KINDS)
def test_an_encoders_sparse_table_gives_what_its_dense_one_does(kind):
    x, y = table(kind)
    codes = x.round()
    on_sparse, on_dense = (
        make_pipeline(OneHotEncoder(sparse_output=is_sparse), kind(**SHORT)).fit(codes, y)
        for is_sparse in (True, False)
    )
    encoded = on_sparse[0].transform(codes)
    expected = outputs(on_dense[-1], encoded.toarray())
    np.testing.assert_array_equal(outputs(on_sparse[-1], encoded), expected)


def test_sparse_dummies_are_read_as_numbers():
    x, y = table(BayesianMLPRegressor)
    dummies = pd.get_dummies(x[:, 0].round(), prefix="load", sparse=True)
    on_sparse, on_dense = (
        outputs(BayesianMLPRegressor(**SHORT).fit(frame, y), frame)
        for frame in (dummies, dummies.to_numpy(float).copy())
    )
    np.testing.assert_array_equal(on_sparse, on_dense)


def test_only_a_sparse_training_table_has_a_limit(fitted, monkeypatch):
    model, x, y = fitted
    expected = outputs(model, x)
    monkeypatch.setattr(base, "MOST_CELLS", x.size)
    clone(model).fit(sparse.coo_array(x), y)
    monkeypatch.setattr(base, "MOST_CELLS", x.size - 1)
    clone(model).fit(x, y)
    np.testing.assert_allclose(outputs(model, sparse.coo_array(x)), expected, rtol=1e-9)
    for too_large in (sparse.coo_array(x), pd.DataFrame(x).astype(pd.SparseDtype(float, 0))):
        with pytest.raises(ValueError, match="360 cells. At most 359"):
            clone(model).fit(too_large, y)


def test_a_huge_sparse_table_is_refused_before_it_is_made_dense():
    with pytest.raises(ValueError, match="1,000,000,000,000 cells. At most 20,000,000"):
        BayesianMLPRegressor().fit(sparse.eye(10**6), np.arange(10**6))


TOWNS = pd.DataFrame({"age": [1, 2, 3], "town": ["7", "Ely", "Rye"], "sex": ["f", "m", "f"]})


@pytest.mark.parametrize(
    ("x", "names"),
    [
        (TOWNS, ["town", "sex"]),
        (TOWNS.astype("category"), ["town", "sex"]),
        (TOWNS.astype("string").where(TOWNS != "7"), ["town", "sex"]),
        (pl.DataFrame(TOWNS.to_dict("list")), ["town", "sex"]),
        (TOWNS.to_numpy(), [1, 2]),
        (TOWNS.to_numpy().tolist(), [1, 2]),
    ],
    ids=["pandas", "categories", "with a gap", "polars", "objects", "lists"],
)
def test_columns_of_text_are_named(fitted, x, names):
    model = fitted[0]
    for call in (lambda: clone(model).fit(x, [0, 1, 0]), lambda: model.predict(x)):
        with pytest.raises(ValueError) as error:
            call()
        assert f"column {names[0]!r} of X has text, such as 'Ely'" in str(error.value)
        assert f'OneHotEncoder(handle_unknown="ignore"), {names})' in str(error.value)


def test_text_that_spells_numbers_is_read(fitted):
    model, x, _ = fitted
    np.testing.assert_array_equal(outputs(model, x.astype(str).astype(object)), outputs(model, x))


# Advice


@pytest.mark.parametrize(
    ("kind", "y", "finding", "advice"),
    [
        (BayesianMLPClassifier, np.arange(20) % 2, "no better than ignoring", "cross_val_score."),
        (BayesianMLPRegressor, np.arange(20) % 3, "no better than ignoring", "cross_val_score."),
        (BayesianMLPRegressor, np.c_[np.arange(20), np.ones(20)], "never vary", "them from y."),
        (BayesianMLPRegressor, np.arange(3), "fewer than 4 values", "Get more rows."),
    ],
    ids=["classes", "numbers", "steady", "scarce"],
)
def test_warnings_advise_only_what_an_estimator_takes(kind, y, finding, advice):
    with pytest.warns(UserWarning) as caught:
        kind(**SHORT).fit(table(kind, len(y))[0], y)
    (found,) = (each for each in caught if finding in str(each.message))
    assert str(found.message).endswith(advice)
    assert found.filename == __file__
    assert not any("=" in str(each.message) for each in caught)


def test_a_warning_that_is_made_an_error_is_reworded_too():
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="more rows.$"):
        BayesianMLPRegressor(**SHORT).fit(np.eye(3), [0.1, 0.25, 0.7])


def test_undone_steps_call_for_no_larger_batches():
    run = SimpleNamespace(steps=200, warm_up=100, stride=10)
    words = base.reworded(Langevin.complaint(run, {"troubles": 5}))
    assert words.endswith("biases the samples. Try more steps.")


def test_a_lack_of_memory_calls_for_a_smaller_network(monkeypatch):
    monkeypatch.setattr(records.psutil, "virtual_memory", lambda: SimpleNamespace(available=1))
    with pytest.raises(ValueError, match=r"free. Use fewer chains, or smaller hidden_layer_sizes"):
        BayesianMLPRegressor(**SHORT).fit(*table(BayesianMLPRegressor))
