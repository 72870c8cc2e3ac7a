"""The speed comparison is fair and keeps its record. No test asserts a speed."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import executed

from ngld_nb.files import read_record
from ngld_nb.studies.bnn import speed

needs_bench = pytest.mark.skipif(
    not all(map(find_spec, ["jax", "blackjax", "optax"])), reason="needs the bench extra"
)


def test_without_the_extra_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"needs jax, blackjax, optax.*\[bench\]"):
        speed.measure_speed(tmp_path / "store")
    assert not (tmp_path / "store").exists()


@needs_bench
@pytest.mark.parametrize("columns", [False, True])
def test_the_baseline_has_our_gradient(columns):
    import jax

    (target, w), rows = speed.problem(1), torch.randint(100, (1, 32))

    def tree(flat):
        return [((a if columns else a.T).numpy(), b.numpy()) for a, b in target.layers(flat[0])]

    batch = target.x[0, rows[0]].numpy(), target.y[0, rows[0]].numpy()
    score = jax.jit(jax.grad(speed._jax_log_density), static_argnames=["columns", "noise_std"])
    found = score(tree(w), batch, columns=columns, noise_std=target.noise_std)
    for a, b in zip(*map(jax.tree.leaves, [found, tree(target.gradient(w, rows))]), strict=True):
        assert np.abs(a + b).max() < 1e-5 * np.abs(b).max()


@needs_bench
def test_a_short_measurement_is_stored_and_tabulated(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "BLOCKS", [(2, True)])
    record = executed("run_speed", part="chains", rounds=2, steps=30, out=tmp_path)["_record"]
    stored = read_record(tmp_path / "speed.json")
    assert stored["results"] == record["results"] and "blackjax" in stored["provenance"]["versions"]
    table = speed.speed_table(stored)
    assert table.baseline.tolist() == ["BlackJAX", "optax", "BlackJAX"]
    for work, result in stored["results"].items():
        ratios = np.divide(result["rounds"]["ours"], result["rounds"]["baseline"])
        assert len(ratios) == 2 and table.ratio[work] == pytest.approx(ratios.mean(), abs=0.006)
