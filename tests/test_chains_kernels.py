"""The CPU kernels: gradients against autograd, the noise, the cache and portability."""

import math
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from conftest import ROOT, python_path
from scipy import stats

from ngld_nb.chains import MLPRegression, streams
from ngld_nb.chains.backprop import backpropagate, networks
from ngld_nb.chains.target import misfit_gradient

SHAPES = [
    (1, (), 1),
    (9, (), 17),
    (1, (1,), 3),
    (1, (100, 100), 32),
    (2, (100, 100), 100),
    (8, (8, 8), 8),
    (7, (7, 9), 9),
    (13, (33, 1, 17), 24),
    (40, (3, 50, 2, 16), 41),
]


def by_autograd(target, w, rows, mask):
    w = w.double().requires_grad_()
    units, masks = target.x[0, rows].double(), list(mask.split(list(target.widths[1:-1]) or 1))
    *hidden, (weight, bias) = target.layers(w)
    for W, b in hidden:
        units = (units @ W.T + b).relu() * masks.pop(0)
    error = units @ weight[0] + bias - target.y[0, rows]
    (error.square().mean() * target.y.shape[1] / (2 * target.noise_std**2)).backward()
    return w.grad


def fenced(array):
    """A copy of `array` between two fences of NaN, and the fences."""
    memory = np.full(len(array) + 128, np.nan, np.float32)
    memory[64:-64] = array
    return memory[64:-64], [memory[:64], memory[-64:]]


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize(("features", "hidden", "size"), SHAPES)
def test_gradients_agree_with_autograd_and_stay_in_bounds(features, hidden, size, dropout):
    x, y, rows = torch.randn(1, 30, features), torch.randn(1, 30), torch.randint(30, (size,))
    target, double = (MLPRegression(x.to(t), y.to(t), hidden) for t in (x.dtype, torch.float64))
    w = 0.3 * torch.randn(target.dim)
    for _, bias in target.layers(w):
        bias.abs_().add_(0.5)  # so that narrow layers are not dead
    mask = (torch.rand(sum(hidden)) >= dropout) / (1 - dropout)
    exact = by_autograd(target, w, rows, mask)

    plain = torch.empty(1, target.dim, dtype=torch.float64)
    misfit_gradient(double, w[None].double(), rows[None], mask[None].double(), plain)
    torch.testing.assert_close(plain[0], exact)

    (net,) = networks(target.widths, x.numpy(), y.numpy(), target.noise_std, size)
    dirty = [np.full_like(a, np.nan) for a in (net.units, net.deltas, net.flipped, w.numpy())]
    arrays, fences = zip(*map(fenced, [*dirty, w.numpy(), mask.numpy()]), strict=True)
    units, deltas, flipped, out, weights, factors = arrays
    net = net._replace(units=units, deltas=deltas, flipped=flipped)
    backpropagate(net, weights, rows.numpy(), factors, out)
    assert np.isnan(fences).all()
    for ours, theirs in zip(
        target.layers(torch.from_numpy(out)), target.layers(exact), strict=True
    ):
        for a, b in zip(ours, theirs, strict=True):
            assert (a - b).abs().max() <= 1e-5 * b.abs().max()


def test_inputs_may_have_any_strides():
    x, y = torch.randn(2, 20, 3).permute(2, 1, 0), torch.randn(20, 3).T
    target, double = MLPRegression(x, y, (9,)), MLPRegression(x.double(), y.double(), (9,))
    w, batch = torch.randn(target.dim, 3).T, torch.randint(20, (6, 3), dtype=torch.int32).T
    exact = double.gradient(w.double(), batch)
    assert (target.gradient(w, batch) - exact).abs().max() < 1e-6 * exact.abs().max()


def test_predictions_do_not_depend_on_the_block():
    x, y = torch.randn(3, 200, 2), torch.randn(3, 200)
    target, w = MLPRegression(x, y), 0.1 * torch.randn(3, 30, 10_501)
    f = target.predict(w, x)
    assert torch.equal(MLPRegression(x[1:2], y[1:2]).predict(w[1:2].clone(), x[1:2])[0], f[1])
    energy = (f[:, -1] - y).square().sum(1) / (2 * 0.2**2) + w[:, -1].square().sum(1) / 2
    torch.testing.assert_close(energy, target.energy(w[:, -1]))


# Random streams


def stream(chain_id=0, seed=0, purpose="test"):
    return streams.new_stream(streams.entropy(seed, purpose, chain_id))


def normals(state, count):
    out = np.empty(count, np.float32)
    streams._fill_normal(state, out)
    return out.astype(float)


def test_the_bits_are_those_of_sfc32():
    state = stream()
    a, b, c, count = state[:32].view(np.uint32).reshape(4, 8).tolist()
    words = np.empty(800, np.int64)
    streams._fill_rows(state, 2**32, words)
    for i, word in enumerate(words):
        j = i % 8
        assert word == (a[j] + b[j] + count[j]) % 2**32
        rotated = (c[j] << 21 | c[j] >> 11) + int(word)
        a[j], b[j], c[j], count[j] = (
            b[j] ^ b[j] >> 9,
            9 * c[j] % 2**32,
            rotated % 2**32,
            count[j] + 1,
        )


def test_noise_moments_and_tails():
    state, n, edges = stream(), 32 * 10**6, np.array([1, 2, 3, 4, 4.5])
    sums, beyond = np.zeros(4), np.zeros((2, 5))
    for _ in range(n // 32_000):
        z = normals(state, 32_000)
        square = z * z
        sums += z.sum(), square.sum(), z @ square, square @ square
        beyond += [[np.count_nonzero(side > edge) for edge in edges] for side in (z, -z)]
    assert (np.abs(sums / n - [0, 1, 0, 3]) < 4 * np.sqrt(np.array([1, 2, 15, 96]) / n)).all()
    expected = n * stats.norm.sf(edges)
    assert (np.abs(beyond - expected) < 4 * np.sqrt(expected)).all()


def test_noise_is_independent_between_chains_seeds_and_purposes():
    states = [*map(stream, range(20)), stream(2**32), stream(seed=1), stream(purpose="other")]
    z = np.stack([normals(state, 160_000) for state in states])
    for values in (z, z * z):
        assert np.abs(np.corrcoef(values) - np.eye(23)).max() < 4.5 / math.sqrt(160_000)


def test_noise_is_independent_between_weights_and_steps():
    state = stream()
    z = np.stack([normals(state, 96) for _ in range(20_000)]).reshape(10_000, 192)
    for values in (z, z * z):
        assert np.abs(np.corrcoef(values.T) - np.eye(192)).max() < 5.5 / math.sqrt(10_000)


@pytest.mark.parametrize("compiled", [True, False])
def test_rows_shuffles_and_masks(compiled):
    generator = streams.new_generator(streams.entropy(0, "test"), torch.device("cpu"))
    state = stream()

    def draw(name, out, *numbers):
        if compiled:
            getattr(streams, f"_{name}")(state, *numbers, out.numpy())
        else:
            getattr(streams, name)([generator], *numbers, out[None])
        return out

    rows = draw("fill_rows", torch.empty(98_000, dtype=torch.int64), 7).view(-1, 2)
    pairs = (7 * rows[:, 0] + rows[:, 1]).bincount()
    assert len(pairs) == 49 and stats.chisquare(pairs).pvalue > 1e-3
    orders = torch.stack([draw("shuffle_rows", torch.arange(4)) for _ in range(4800)])
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3
    mask = draw("fill_mask", torch.empty(100_000), 0.2)
    assert mask.unique().tolist() == [0, 1.25] and abs(mask.mean() - 1) < 4 * 0.5 / 100_000**0.5


# Other processes


def python(code, folder, **variables):
    env = os.environ | {"PYTHONPATH": python_path(folder)} | variables
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


PROBE = """
import numpy as np
from ngld_nb.chains.packs import kernel, packs
from ngld_nb.langevin.rules import drift

@kernel
def move(w):
    packs(w)[0] = drift(packs(w)[0], packs(w)[0], 2.0)

w = np.ones(8, np.float32)
move(w)
print(w[0], len(move.stats.cache_hits))
"""


def test_kernels_are_cached_until_a_rule_changes(tmp_path):
    package = tmp_path / "ngld_nb"
    shutil.copytree(ROOT / "ngld_nb", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "probe.py").write_text(PROBE)
    probe = partial(
        python, "import ngld_nb.probe", tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "kept")
    )
    assert probe() == ["3.0", "0"]
    assert list(tmp_path.glob("kept/*/probe.move*.nbi"))
    rules = package / "langevin/rules.py"
    rules.write_text(rules.read_text().replace("weights + time_step", "weights + 2 * time_step"))
    assert probe() == ["5.0", "0"]


RUN = """
import sys, torch
import ngld_nb.optim
assert "numba" not in sys.modules
from ngld_nb.chains import MLPRegression, sample, sgmcmc
torch.manual_seed(0)
target = MLPRegression(torch.randn(1, 20, 2), torch.randn(1, 20), (20, 9))
w = sample(target, "psgld", torch.randn(1, target.dim), step_size=1e-3, iterations=4, keep=1)
print(len(sgmcmc._advance.stats.cache_hits), *w.flatten().tolist())
"""


def test_the_sampler_is_cached_and_runs_without_vector_extensions(tmp_path, capsys):
    exec(RUN.replace('assert "numba" not in sys.modules', ""), {})
    here = capsys.readouterr().out.split()[1:]
    assert python(RUN, ROOT) == ["1", *here]
    oldest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    hits, *generic = python(RUN, ROOT, NUMBA_CACHE_DIR=str(tmp_path), **oldest)
    assert hits == "0"
    np.testing.assert_allclose(np.array(generic, float), np.array(here, float), atol=1e-5)


# Numba itself still relies on typed pointers, so only this package's instructions are held to it.
UNTYPED = """
import sys
from llvmlite import ir

def insist_on(keyword, emit):
    def checked(*arguments, **keywords):
        if sys._getframe(1).f_globals["__name__"].startswith("ngld_nb"):
            assert keywords.get(keyword), f"{emit.__name__} relies on a typed pointer"
        return emit(*arguments, **keywords)
    return checked

ir.IRBuilder.load = insist_on("typ", ir.IRBuilder.load)
ir.IRBuilder.gep = insist_on("source_etype", ir.IRBuilder.gep)
"""


def test_the_kernels_compile_with_opaque_pointers(tmp_path):
    opaque = {"LLVMLITE_ENABLE_IR_LAYER_TYPED_POINTERS": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
    _, *weights = python(UNTYPED + RUN + "assert target.compiled", ROOT, **opaque)
    _, *usual = python(RUN, ROOT)
    assert weights == usual


def test_the_sampler_runs_with_numba_switched_off():
    code = RUN.replace("len(sgmcmc._advance.stats.cache_hits)", "target.compiled")
    compiled, *weights = python(code, ROOT, NUMBA_DISABLE_JIT="1")
    assert compiled == "False" and np.isfinite(np.array(weights, float)).all()
