"""Coverage, MMD, KSD, thinning and MDS."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from conftest import REFERENCE
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn.metrics import r2_score

from ngld_nb.metrics import coverage, discrepancy, ksd, mmd, mmd_thin, q2, stein, stein_thin
from ngld_nb.metrics.discrepancy import mds, mmd_matrix
from ngld_nb.metrics.stein import SteinKernel, median_distance, regularised_ksd2

GOLD = dict(np.load(REFERENCE / "metrics.npz"))
X, Y, SCORE = GOLD["x"], GOLD["y"], GOLD["score"]
PENALTIES = {"log_density": GOLD["log_p"], "laplacian": GOLD["lap_plus"]}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def agrees(value, name, tolerance=1e-10):
    atol = tolerance * np.abs(GOLD[name]).max()
    np.testing.assert_allclose(value, GOLD[name], rtol=0, atol=atol)


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(params=[512, 7], ids=["one block", "ragged blocks"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(discrepancy, "BLOCK", request.param)


@pytest.mark.usefixtures("_blocks")
def test_mmd_reference_values():
    agrees(mmd(X, Y), "mmd", 1e-7)
    agrees(mmd_matrix(GOLD["sets"]), "mmd_matrix", 1e-7)
    assert mmd_thin(X, 25).tolist() == GOLD["mmd_thin_idx"].tolist()


@pytest.mark.usefixtures("_blocks")
def test_stein_reference_values():
    agrees(median_distance(X), "ell")
    kernel = SteinKernel(X, SCORE)
    agrees(kernel.block(slice(10), slice(10)), "stein_gram_head")
    agrees(kernel.block(slice(10))[:, :10], "stein_gram_head")
    agrees(ksd(X, SCORE), "ksd")
    agrees(ksd(X, SCORE, lengthscale=1), "ksd_ell1")
    agrees(regularised_ksd2(X, SCORE, strength=GOLD["reg_lambda"], **PENALTIES), "reg_ksd2")
    assert stein_thin(X, SCORE, 25).tolist() == GOLD["stein_idx"].tolist()
    assert stein_thin(X, SCORE, 25, **PENALTIES).tolist() == GOLD["reg_stein_idx"].tolist()


def test_mds_reference_values_and_signs():
    points = mds(GOLD["mmd_matrix"])
    agrees(squareform(pdist(points)), "mds_distances", 1e-7)
    agrees((points**2).sum(0), "mds_eigenvalues", 1e-7)
    assert (points.max(0) > -points.min(0)).all()
    np.testing.assert_allclose(mds(GOLD["mmd_matrix"][::-1, ::-1])[::-1], points, atol=1e-10)


def test_mds_of_too_few_samples_to_fill_a_plane():
    assert mds([[0.0]]).tolist() == [[0, 0]]
    np.testing.assert_allclose(mds([[0, 2], [2, 0]]), [[1, 0], [-1, 0]], atol=1e-7)


def test_regularisation_ignores_a_constant_and_follows_its_strength():
    picks = stein_thin(X, SCORE, 25, log_density=GOLD["log_p"] - 1e9, laplacian=GOLD["lap_plus"])
    assert picks.tolist() == GOLD["reg_stein_idx"].tolist()
    weak, strong = (
        stein_thin(X, SCORE, 25, log_density=GOLD["log_p"], strength=s) for s in (0, 1e6)
    )
    assert weak.tolist() == GOLD["stein_idx"].tolist()
    assert set(strong) == {GOLD["log_p"].argmax()}


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.asfortranarray, lambda a: torch.tensor(a, requires_grad=True).float()],
)
def test_any_container(convert):
    values = mmd(convert(X), convert(Y)), ksd(convert(X), convert(SCORE))
    assert [type(value) for value in values] == [float, float]
    assert values == pytest.approx((float(GOLD["mmd"]), float(GOLD["ksd"])), rel=1e-6)


def test_inputs_are_left_alone():
    x, scores = X.copy(), SCORE.copy()
    x.flags.writeable = scores.flags.writeable = False
    assert mmd(x, scores) > 0 and ksd(x, scores) > 0
    assert len(mmd_thin(x, 3)) == len(stein_thin(x, scores, 3)) == 3


@pytest.mark.parametrize("offset", [0, 1e3, 1e6])
def test_far_from_the_origin_in_float32(offset):
    x = (offset + normal(200, 500)).astype(np.float32)
    assert 0 <= mmd(x, x) < 1e-6 and 0 <= mmd(x, x[::-1]) < 1e-6
    near = x.astype(float) - offset
    assert mmd(x[:90], x[90:]) == pytest.approx(mmd(near[:90], near[90:]), rel=1e-9)
    assert ksd(x, -near) == pytest.approx(ksd(near, -near), rel=1e-9)


def test_tight_samples_far_from_each_other():
    x, y = 1e-3 * X, 1e-3 * Y + 1e5
    expected = 2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean()
    assert mmd(x, y) ** 2 == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("n", [2, 3, 4, 6])
def test_the_median_of_odd_and_even_numbers_of_pairs(n):
    assert median_distance(X[:n]) == pytest.approx(np.median(pdist(X[:n])), rel=1e-12)


def test_runaway_points_do_not_spoil_the_median():
    x = np.concatenate([1e30 * Y[:10], X])
    assert median_distance(x) == pytest.approx(np.median(pdist(x)), rel=1e-12)


def test_the_median_of_a_long_chain_is_from_all_its_length(monkeypatch):
    monkeypatch.setattr(stein, "MEDIAN_POINTS", 500)
    x = normal(1500, 20) * np.linspace(1, 3, 1500)[:, None]
    assert median_distance(x) == pytest.approx(np.median(pdist(x)), rel=0.05)


@pytest.mark.parametrize("moved", [0, 5])
def test_a_stuck_chain(moved):
    x = np.tile(normal(40) + 100, (50, 1))
    x[:moved] += normal(moved, 40)
    for call in (lambda: ksd(x, -x), lambda: stein_thin(x, -x, 3)):
        with pytest.raises(ValueError, match="stuck.*pass a lengthscale"):
            call()
    assert mmd_thin(x, 1).tolist() == [moved]
    stuck = x[moved:]
    assert ksd(stuck, -stuck, 2) == pytest.approx(math.sqrt(x[-1] @ x[-1] + 40 / 4))
    assert stein_thin(stuck, -stuck, 3, 2).tolist() == mmd_thin(stuck, 3).tolist() == [0, 0, 0]


@pytest.mark.usefixtures("_blocks")
def test_ties_go_to_the_lowest_index_and_picks_may_repeat():
    x = normal(11, 37)
    copies = np.tile(x, (3, 1))
    assert mmd_thin(copies, 30).tolist() == mmd_thin(x, 30).tolist()
    assert stein_thin(copies, -copies, 30, 5).tolist() == stein_thin(x, -x, 30, 5).tolist()


def test_20000_samples_need_no_square_of_memory():
    few = normal(100, 2)
    x = np.tile(few, (200, 1))  # the same distribution, so the answers are known
    square = 8 * len(x) ** 2
    value, peak = peak_bytes(mmd, x, few + 1)
    assert value == pytest.approx(mmd(few, few + 1), rel=1e-9) and peak < square / 16
    value, peak = peak_bytes(ksd, x, -x)
    assert value == pytest.approx(ksd(few, -few, median_distance(x)), rel=1e-9)
    assert peak < square / 16


def test_mmd_matrix_holds_two_mapped_samples_at_a_time(tmp_path):
    samples = []
    for i in range(12):
        np.save(tmp_path / f"{i}.npy", (normal(40 - i, 2000) + i).astype(np.float32))
        samples.append(np.load(tmp_path / f"{i}.npy", mmap_mode="r"))
    matrix, peak = peak_bytes(mmd_matrix, samples)
    assert peak < 1.2 * peak_bytes(mmd_matrix, samples[:2])[1]
    assert matrix[7, 3] == pytest.approx(mmd(samples[7], samples[3]))
    assert (matrix == matrix.T).all() and not matrix.diagonal().any()


def test_coverage_by_hand():
    low, high = torch.zeros(2, 3), [[2, 2, 2], [1, 1, 4]]
    shared = coverage(low, high, [0.5, 1, 3])
    assert shared.picp.tolist() == [2 / 3, 2 / 3] and shared.ccp.tolist() == [1, 0.5, 0.5]
    assert type(shared.mcp) is float and shared.mcp == 2 / 3
    own = coverage(low, high, [[1, 1, 1], [0, 1, 1]])
    assert own.picp.tolist() == [1, 1 / 3] and own.ccp.tolist() == [0.5, 0.5, 1]
    assert coverage([0, 1], [1, 1], [0.5, 1]).picp.tolist() == [0.5]


def test_q2_is_r2_for_each_training_set():
    prediction, target = normal(2, 4, 30)
    expected = r2_score(target.T, prediction.T, multioutput="raw_values")
    np.testing.assert_allclose(q2(prediction, target), expected)
    assert q2(prediction, target[2])[2] == pytest.approx(expected[2])
    single = q2(torch.tensor(prediction[0]), target[0])
    assert type(single) is float and single == pytest.approx(expected[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mmd(X, Y[:, :2]), "same dimension"),
        (lambda: mmd(X[:, 0], Y), r"x must be \(points, d\)"),
        (lambda: mmd(X, GOLD["sets"]), "y must be .* pool several chains"),
        (lambda: mmd(X, Y[:0]), "y is empty"),
        (lambda: mmd(X * 1e200, Y), "diverged"),
        (lambda: mmd_matrix([X, Y * np.nan]), r"samples\[1\] contains NaN"),
        (lambda: mmd_matrix([]), "empty"),
        (lambda: mmd_thin(X, 0), "m must be a whole number"),
        (lambda: mds(X), "square"),
        (lambda: mds([[0, 1], [2, 0]]), "symmetric"),
        (lambda: mds(np.eye(3)), "0 on the diagonal"),
        (lambda: ksd(X, SCORE[1:]), "at each row of x"),
        (lambda: ksd(X, SCORE * np.inf), "scores contains NaN or infinity"),
        (lambda: ksd(X, SCORE, 0), "lengthscale must be"),
        (lambda: ksd(X[:1], SCORE[:1]), "one point"),
        (lambda: stein_thin(X, SCORE, 2.5), "m must be a whole number"),
        (lambda: stein_thin(X, SCORE, 2, log_density=[0.0]), "one for each row"),
        (lambda: stein_thin(X, SCORE, 2, laplacian=-np.ones(120)), "only the positive"),
        (lambda: stein_thin(X, SCORE, 2, strength=1), "pass that too"),
        (lambda: coverage(X, X[1:], X), "must match"),
        (lambda: coverage(X + 1, X, X), "swapped"),
        (lambda: coverage(X, X + 1, X[:, 0]), "one target for each point"),
        (lambda: coverage(X, X * np.nan, X), "high contains NaN"),
        (lambda: q2(X[:, :1], X[:, 0]), "one target for each point"),
        (lambda: q2(GOLD["sets"], X[0]), "training sets, points"),
        (lambda: q2([1, 2, 3], [0.1, 0.1, 0.1]), "does not vary"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
