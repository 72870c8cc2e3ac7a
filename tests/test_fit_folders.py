"""Stopping and resuming `fit`, and the stored format."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from conftest import ROOT
from helpers import Custom, Rows, X, Y, mlp, quick, stopped, with_batch_norm
from test_fit_inputs import DATASET
from torch import nn
from torch.utils.data import DataLoader

from ngld_nb import Posterior, fit
from ngld_nb.files import Damaged, locked
from ngld_nb.methods.descent import Descent
from ngld_nb.methods.underdamped import Underdamped
from ngld_nb.posterior import samples
from ngld_nb.posterior.resuming import call_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMATS = ROOT / "tests/formats"


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp())


def shuffled():
    return DataLoader(DATASET, 30, shuffle=True, generator=torch.Generator())


NOISY = X[:, 0] + 0.3 * torch.randn(len(X), generator=torch.Generator().manual_seed(1))
RUNS = {
    "batches": lambda: (mlp, (X, Y), {"batch_size": 30}),
    "BatchNorm and a loader": lambda: (normed, shuffled(), {}),
    "augmented": lambda: (
        mlp,
        Rows(lambda i: (X[i] + 0.1 * torch.randn(4), Y[i])),
        {"batch_size": 8},
    ),
    "noise": lambda: (lambda: mlp(4, 1), (X, NOISY), {"likelihood": "student"}),
    "hmc": lambda: (mlp, (X, Y), {"method": "hmc"}),
    "map": lambda: (mlp, (X, Y), {"method": "map"}),
    "auto": lambda: (mlp, (X, Y), {"temperature": "auto", "validation": (X, Y)}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_has_the_same_bits(name, tmp_path, monkeypatch):
    def run(folder):
        make, data, options = RUNS[name]()
        return quick(make, data, steps=200, folder=folder, **options)

    whole = run(None)
    for step in (0, 30, 130):
        stopped(run, tmp_path, step)
        torch.manual_seed(step)
    resumed = run(tmp_path)
    assert resumed.draws(X).equal(whole.draws(X)) and resumed.run["finished"]
    assert not (tmp_path / "state.pt").exists()
    monkeypatch.delattr(Underdamped, "advance")  # a finished run is only opened
    again = run(tmp_path)
    assert again.draws(X).equal(whole.draws(X))
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["ensemble", "laplace", "swag", "dropout"])
def test_a_training_run_resumes_with_the_same_bits(method, tmp_path, monkeypatch):
    def run(folder):
        return quick(normed, (X, Y), method=method, steps=200, batch_size=30, folder=folder)

    whole = run(None)
    stopped(run, tmp_path, 50, Descent)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ngld_nb.posterior.fitting.finish", lambda *_: 1 / 0)  # after the last draw
        run(tmp_path)
    assert run(tmp_path).draws(X).equal(whole.draws(X))


def steps_of_a_stopped_run(folder, monkeypatch, data=(X, Y), make=mlp, **options):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ngld_nb.posterior.fitting.explore", lambda *_: 1 / 0)
        fit(make, data, folder=folder, **options)
    return call_in(folder)["steps"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"batch_size": -(-len(X) // 20)}, 3000),
        ({"batch_size": 2}, 4000),
        ({}, 4000),
        ({"batch_size": 30, "method": "ensemble"}, 4000),
        ({"batch_size": 30, "steps": 4000}, 4000),
        (
            {
                "batch_size": 30,
                "data": (X, NOISY),
                "make": lambda: mlp(4, 1),
                "likelihood": "student",
            },
            16_000,
        ),
    ],
)
def test_only_a_classifier_on_few_batches_makes_fewer_steps(
    options, expected, tmp_path, monkeypatch
):
    assert steps_of_a_stopped_run(tmp_path, monkeypatch, **options) == expected


def test_a_run_that_began_with_4000_steps_resumes_with_them(tmp_path, monkeypatch):
    steps_of_a_stopped_run(tmp_path, monkeypatch, batch_size=30, steps=4000)
    assert steps_of_a_stopped_run(tmp_path, monkeypatch, batch_size=30) == 4000


def plain_run(folder, data=(X, Y), make=mlp, **options):
    return quick(make, data, steps=200, folder=folder, **options)


def test_resuming_does_not_repeat_the_work(tmp_path, monkeypatch):
    stopped(plain_run, tmp_path, 170)
    advance, strides = Underdamped.advance, itertools.count()
    monkeypatch.setattr(Underdamped, "advance", lambda *given: (next(strides), advance(*given))[1])
    plain_run(tmp_path)
    assert next(strides) == 3


@pytest.mark.parametrize("state", ["older", "missing"])
def test_a_killed_run_has_samples_beyond_its_state(state, tmp_path, monkeypatch):
    stopped(plain_run, tmp_path, 80)
    older = (tmp_path / "state.pt").read_bytes()
    stopped(plain_run, tmp_path, 150)
    (tmp_path / "state.pt").unlink()
    if state == "older":
        (tmp_path / "state.pt").write_bytes(older)
    assert plain_run(tmp_path).draws(X).equal(plain_run(None).draws(X))


def test_an_unfinished_run_says_so(tmp_path, monkeypatch):
    stopped(plain_run, tmp_path / "run", 20)
    with pytest.raises(ValueError, match="no samples yet.*unfinished"):
        Posterior.load(tmp_path / "run", mlp())
    stopped(plain_run, tmp_path / "run", 150)
    with pytest.warns(UserWarning, match="unfinished"):
        post = Posterior.load(tmp_path / "run", mlp())
    assert "unfinished" in repr(post) and post.draws(X).shape[:2] == (2, 7)
    with pytest.raises(ValueError, match="unfinished"):
        post.collect()
    post.save(tmp_path / "post.pt")
    with pytest.warns(UserWarning, match="unfinished"):
        Posterior.load(tmp_path / "post.pt", mlp())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0 and not 1"),
        ({"prior": 1}, "prior=None and not 1.0"),
        ({"data": (X, Y.index_fill(0, torch.tensor([199]), 1 - Y[199]))}, "other data"),
        ({"data": (X + 1, Y)}, "other data"),
        ({"forward": lambda model, x: 2 * model(x)}, "computes something else"),
        ({"make": lambda: mlp().double()}, "other starting weights"),
    ],
)
def test_another_call_leaves_the_folder_alone(change, message, tmp_path, monkeypatch):
    stopped(plain_run, tmp_path, 150)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        plain_run(tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_folder_in_use_or_of_another_kind_is_refused(tmp_path):
    with locked(tmp_path / ".lock"), pytest.raises(ValueError, match="Another fit"):
        plain_run(tmp_path)
    Posterior(mlp(), folder=tmp_path).collect()
    with pytest.raises(ValueError, match="no run to resume"):
        plain_run(tmp_path)


@pytest.mark.parametrize(
    "name", ["sample-000019.pt", "sample-000003.pt", "frozen.pt", "posterior.pt"]
)
def test_a_folder_that_lacks_a_file_does_not_open(name, tmp_path):
    plain_run(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(Damaged, match=f"{name} is missing"):
        Posterior.load(tmp_path, mlp())


def test_frozen_tensors_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 2))
    quick(model, (X, Y), params="last_layer", folder=tmp_path / "fit").save(tmp_path / "post.pt")
    model[:2].requires_grad_(False)
    post = Posterior(model, folder=tmp_path / "loop")
    for _ in range(20):
        post.collect()
    for files in (tmp_path.glob(pattern) for pattern in ("fit/*", "loop/*", "post.pt")):
        assert 1 < sum(path.stat().st_size for path in files) / (4 * 400 * 400) < 1.25


def test_a_frozen_tensor_that_changes_is_kept_with_its_sample(tmp_path):
    model, expected = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)), []
    post = Posterior(model, folder=tmp_path)
    for shift in (0, 0, 0, 1, 0, 0):
        model[0].bias += shift
        post.collect()
        expected.append(model(X))
    torch.testing.assert_close(Posterior.load(tmp_path, model).draws(X)[0], torch.stack(expected))


def activated(activation, image=False):
    first = nn.Conv1d(4, 8, 1) if image else nn.Linear(4, 8)

    def forward(m, x):
        return m.head(activation(m.first(x)).reshape(len(x), 8))

    return Custom(forward, first=first, head=nn.Linear(8, 2))


@pytest.mark.parametrize("how", ["fit", "collect", "predict"])
def test_a_model_that_computes_something_else_is_refused(how, tmp_path):
    image = how == "predict"  # its form cannot be told from the first layer
    if how == "fit":
        post = quick(lambda: activated(nn.functional.silu), (X, Y))
    else:
        post = Posterior(activated(nn.functional.silu, image))
        post.collect()
    if image:
        post.predict(X[..., None])
    post.save(tmp_path / "post.pt")
    Posterior.load(tmp_path / "post.pt", activated(nn.functional.silu, image).double())
    post.model = activated(nn.functional.gelu, image)
    for call in (lambda: Posterior.load(tmp_path / "post.pt", post.model), lambda: post.predict(X)):
        with pytest.raises(ValueError, match="another model"):
            call()


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_samples_pass_between_wrapped_and_plain_models(wrap, tmp_path):
    model = mlp()
    for saved, loaded in [(wrap(model), mlp()), (model, wrap(mlp()))]:
        post = Posterior(saved)
        post.collect()
        post.save(tmp_path / "post.pt")
        found = Posterior.load(tmp_path / "post.pt", loaded).draws(X)
        torch.testing.assert_close(found[0, 0], model(X))


@pytest.mark.parametrize("content", [mlp().state_dict(), {"epoch": 3}, torch.ones(3)])
def test_plain_weights_are_called_that(content, tmp_path):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not a posterior, but plain weights"):
        Posterior.load(tmp_path / "model.pt", mlp())


def test_a_pickled_model_is_not_called_damaged(tmp_path):
    torch.save(mlp(), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="Python objects"):
        Posterior.load(tmp_path / "model.pt", mlp())


def test_of_two_saves_at_once_one_wins_whole(tmp_path):
    posts = [Posterior(nn.Linear(300, 300)) for _ in range(2)]
    for post in (*posts, posts[1]):
        post.collect()
    for _ in range(10):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda post: post.save(tmp_path / "post.pt"), posts))
        assert len(Posterior.load(tmp_path / "post.pt", nn.Linear(300, 300))) in (1, 2)
    assert os.listdir(tmp_path) == ["post.pt"]


def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path):
    resource = pytest.importorskip("resource")
    post = Posterior(nn.Linear(300, 300))
    post.collect()
    (tmp_path / "post.pt").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="post.pt could not be written: File too large") as error:
            post.save(tmp_path / "post.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_of_format_1_takes_more_samples_and_is_saved_anew(tmp_path):
    folder, x = shutil.copytree(FORMATS / "v1-folder", tmp_path / "old"), torch.randn(5, 2)
    post = Posterior.load(folder, with_batch_norm())
    old = post.predict(x).probs
    post.collect()
    expected = (3 * old + post.model.eval()(x).softmax(1)) / 4
    post.save(tmp_path / "post.pt")
    for path in (folder, tmp_path / "post.pt"):
        found = Posterior.load(path, with_batch_norm()).predict(x)
        torch.testing.assert_close(found.probs, expected)


TABLE = pd.DataFrame(
    {"age": [float(i) for i in range(12)], "dose": [float(i**2 % 7) for i in range(12)]}
)


def fixed_line():
    line = nn.Linear(2, 1)
    line.load_state_dict({"weight": torch.tensor([[2.5, 0.0]]), "bias": torch.zeros(1)})
    return line


def v2_run(folder):
    """The call that made the two folders of format 2."""
    y = 3 * TABLE.age + (-1) ** TABLE.age
    options = {"likelihood": "gaussian", "chains": 1, "steps": 100, "samples": 2}
    return quick(fixed_line(), (TABLE, y), folder=folder, **options)


def test_a_pooling_of_tokens_is_part_of_the_behaviour(tmp_path):
    def pooled(pool):
        return Custom(lambda m, x: m.net(pool(m.embed(x), 1)), embed=nn.Embedding(5, 4), net=mlp())

    post = Posterior(pooled(torch.mean))
    post.collect()
    post.save(tmp_path / "post.pt")
    with pytest.raises(ValueError, match="another model"):
        Posterior.load(tmp_path / "post.pt", pooled(torch.amax))


def test_a_file_of_format_2_predicts_what_it_did():
    post = Posterior.load(FORMATS / "v2-categorical.pt", with_batch_norm())
    expected = torch.tensor([[0.5359, 0.3964, 0.0677], [0.5238, 0.3986, 0.0776]])
    found = post.predict(TABLE[["dose", "age"]][:2]).probs
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert post.temperature == 0.5 and post.draws(TABLE).shape == (2, 2, 12, 3)


def test_a_folder_of_format_2_predicts_what_it_did():
    found = Posterior.load(FORMATS / "v2-folder", nn.Linear(2, 1)).predict(TABLE[:2])
    expected = [[-0.4370, 2.9456, 3.2719], [-0.8436, 2.1246, 3.2425]]
    both = torch.cat([found.samples, found.noise_std], 1)
    torch.testing.assert_close(both, torch.tensor(expected), rtol=0, atol=1e-4)


def test_a_file_of_format_3_predicts_what_it_did():
    """It has one sample, whose logits are 2.5 times the first input, and 0."""
    post = Posterior.load(FORMATS / "v3-sharpened.pt", nn.Linear(2, 2))
    expected = torch.tensor([1.5 * 2.5, 0]).softmax(0)
    torch.testing.assert_close(post.predict([[1.0, 7.0]]).probs[0], expected)


def test_an_unfinished_folder_of_format_2_resumes(tmp_path):
    post = v2_run(shutil.copytree(FORMATS / "v2-unfinished", tmp_path / "run"))
    assert len(post) == 2 and post.predict(TABLE).report(3 * TABLE.age)["rmse"] < 2


@pytest.mark.parametrize(("most", "reads"), [(2**26, 1), (0, 5)])
def test_one_prediction_reads_small_samples_once(most, reads, tmp_path, monkeypatch):
    x = torch.randn(50, 2)
    options = {"steps": 100, "chains": 1, "progress": False, "folder": tmp_path}
    post = fit(lambda: nn.Linear(2, 2), (x, (x[:, 0] > 0).long()), **options)
    expected, read, paths = post.predict(x).probs, samples.read, []

    def counted(path, *arguments, **keywords):
        paths.append(path.name)
        return read(path, *arguments, **keywords)

    monkeypatch.setattr(samples, "MOST_REMEMBERED", most)
    monkeypatch.setattr(samples, "read", counted)
    torch.testing.assert_close(post.predict(x, 10).probs, expected)
    assert paths.count("sample-000001.pt") == reads
