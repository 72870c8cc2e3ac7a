"""The benchmark as a GPU runs it, on the CPU: many fits in a call, from one random stream."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from test_chains import close, problem, run
from torch.overrides import TorchFunctionMode

from ngld_nb.chains import descent, sgmcmc, streams
from ngld_nb.runs.store import Store
from ngld_nb.studies import bnn
from ngld_nb.studies.bnn import blocks, runner
from ngld_nb.studies.bnn.blocks import Block, Fit
from ngld_nb.studies.bnn.config import METHODS, configure, step_grid
from ngld_nb.studies.bnn.draws import draws_of
from ngld_nb.studies.bnn.inference import score
from ngld_nb.studies.bnn.scores import inside

STEPPING = [method for method in METHODS if method not in ("hmc", "la-kfac")]
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__"}


def short(method, **changes):
    lengths = {"iterations": 8, "samples": 2, "map_epochs": 2} | changes
    known = {k: v for k, v in lengths.items() if getattr(configure(method=method), k)}
    return configure(method=method, **known)


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls[function.__name__] += 1
        return function(*args, **(kwargs or {}))


def operations(method, sets, iterations):
    blocks.map_estimates.cache_clear()
    config = short(method, iterations=iterations)
    block = Block(tuple(Fit(config, 100 + number) for number in range(sets)))
    assert block.target.one_stream
    with Counting() as counting:
        list(draws_of(block))
    return counting.calls


@pytest.mark.parametrize("method", STEPPING)
def test_more_steps_cost_as_many_operations_for_any_block_and_read_nothing_back(method):
    few, many = (operations(method, n, 16) - operations(method, n, 8) for n in (2, 7))
    assert few == many and few["baddbmm"] >= 8
    assert not READS & few.keys()


@pytest.mark.parametrize("method", [*sgmcmc.METHODS, "adam", "dropout", "sgd"])
def test_on_the_same_numbers_one_stream_follows_the_compiled_path(method, monkeypatch):
    steps = torch.tensor([1e-5, 2e-5, 3e-5]) * (100 if method in ("adam", "dropout") else 1)
    compiled = run(method, *problem(), steps)
    purpose = {"adam": "adam", "dropout": "adam", "sgd": "sgd"}.get(method, "sample")
    own = [streams.new_stream(streams.entropy(0, purpose, chain)) for chain in range(3)]

    def given(draw, dtype, multiple):
        def fill(generators, *arguments):
            *numbers, out = arguments
            assert len(generators) == 1
            for stream, chain in zip(own, out, strict=True):
                padded = np.zeros(len(chain) + -len(chain) % multiple, dtype)
                padded[: len(chain)] = chain
                draw(stream, *numbers, padded)
                chain.copy_(torch.from_numpy(padded[: len(chain)]))

        return fill

    monkeypatch.setattr(sgmcmc, "fill_normal", given(streams._fill_normal, "f", 16))
    monkeypatch.setattr(sgmcmc, "fill_rows", given(streams._fill_rows, np.int64, 1))
    monkeypatch.setattr(descent, "shuffle_rows", given(streams._shuffle_rows, np.int64, 1))
    monkeypatch.setattr(descent, "fill_mask", given(streams._fill_mask, "f", 1))
    target, w0 = problem()
    target.compiled, target.one_stream = False, True
    close(compiled - w0[:, None], run(method, target, w0, steps) - w0[:, None], 2e-3)


def test_one_stream_gives_each_chain_its_own_numbers():
    stream = [torch.Generator().manual_seed(0)]
    noise, rows = torch.empty(3, 10_000), torch.arange(50).repeat(3, 1)
    streams.fill_normal(stream, noise)
    streams.shuffle_rows(stream, rows)
    assert (noise.corrcoef() - torch.eye(3)).abs().max() < 4 / 100
    assert len(rows.unique(dim=0)) == 3 and rows.sort().values.eq(torch.arange(50)).all()


@pytest.mark.parametrize("method", ["sgld", "ensemble", "dropout", "swag"])
def test_each_fit_of_a_block_gets_its_own_data_and_step_size(method):
    """A step of 1e-12 stays at its start; a real one fits its own set better than the other."""
    real = {"ensemble": 0.01, "dropout": 0.01}.get(method, step_grid("af1", method)[-1])
    lengths = {"iterations": 60, "samples": 4, "map_epochs": 150}
    configs = [short(method, step_size=step, **lengths) for step in (1e-12, real)]
    block = Block(tuple(Fit(c, number) for number, c in product((0, 1), configs)))
    starts, found = block.start(), list(draws_of(block))
    origin = starts if configs[0].map_epochs else 0 * starts
    moved = [float((d.weights - w).norm(dim=1).mean()) for d, w in zip(found, origin, strict=True)]
    assert moved[1] > 1.5 * moved[0] and moved[3] > 1.5 * moved[2]
    energies = [
        [s.target().energy(found[i].weights).mean() for s in block.sets[::2]] for i in (1, 3)
    ]
    assert energies[0][0] - energies[0][1] < energies[1][0] - energies[1][1]
    for data, draws, x in zip(block.sets, found, block.x_test, strict=True):
        again = data.target().predict(draws.weights[None], x[None])[0]
        torch.testing.assert_close(draws.functions, again)


def test_a_chain_that_diverges_spoils_no_other():
    fits = tuple(Fit(short("sgld", iterations=40, step_size=step), 0) for step in (1, 1e-6))
    assert [entry["diverged"] for entry, _ in score(Block(fits))] == [True, False]


def test_blocks_and_lone_fits_fill_one_record(tmp_path, monkeypatch):
    options = {"method": "la-kfac", "samples": 4, "map_epochs": 400}
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    alone = bnn.run(datasets=4, out=tmp_path / "alone", **options).record
    bnn.run(datasets=1, out=tmp_path, **options)
    monkeypatch.setattr(runner, "is_batched", lambda device: True)
    result = bnn.run(datasets=4, out=tmp_path, **options)
    record = Store(tmp_path).load(result.folder.name)
    assert record["sets"]["0"] == alone["sets"]["0"] and record["sets"] != alone["sets"]
    assert record["metrics"]["q2"] == pytest.approx(alone["metrics"]["q2"], abs=0.02)
    assert inside(record, "latent").shape == (4, 200)


def test_coverage_is_scored_on_all_samples_and_the_rest_on_those_compared():
    config = configure(iterations=200, samples=100, compared=5, map_epochs=50)
    ((entry, arrays),) = score(Block((Fit(config, 0),)))
    ((full, whole),) = score(Block((Fit(configure(iterations=200, map_epochs=50), 0),)))
    assert entry["latent"] == full["latent"] and entry["ksd"] != full["ksd"]
    np.testing.assert_array_equal(arrays["weights"], whole["weights"][[0, 25, 50, 74, 99]])
    np.testing.assert_array_equal(arrays["functions"], whole["functions"][[0, 25, 50, 74, 99]])
