"""Every criterion of the benchmark comes out both ways, on made-up results."""

import re
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from ngld_nb.studies.bnn.cells import series_label
from ngld_nb.studies.bnn.claims import claims_table
from ngld_nb.studies.bnn.config import REVISION, configure, expand, step_grid
from ngld_nb.studies.bnn.inference import LENGTHSCALES
from ngld_nb.studies.bnn.problems import PROBLEMS
from ngld_nb.studies.bnn.tables import published_scores

KSD = {"swag": 1, "ensemble": 10, "sgld-svrg": 100, "sghmc-svrg": 100, "psgld": 100}


def position(c):
    grid = step_grid(c.problem, c.method)
    return grid.index(c.step_size) if grid else 0


def as_the_slides_say(c, rng):
    """One training set's PICP, Q² and KSD."""
    k, steady = position(c), c.method in KSD
    picp = 0.3 + 0.06 * k + rng.uniform(-0.1, 0.1) - 0.1 * bool(c.cycle)
    picp = {"swag": 0.1, "la-kfac": 0.99, "dropout": picp - 0.1}.get(c.method, picp)
    if c.minibatches and k >= 7 or c.method == "ensemble" and k == 7:
        picp = 0.95 if k == 7 and c.method != "psgld" else 0.99
    q2 = -5 if (c.method, k) == ("sgld-cv", 9) else 0.99
    return picp, q2, KSD.get(c.method, 1000) * np.exp(rng.normal(0, 0.05 if steady else 0.5))


def the_opposite(c, rng):
    picp = {"swag": 0.5, "dropout": 0.95}.get(c.method, 0.7 if c.cycle else 0.6)
    ksd = 1e4 if c.method == "swag" else 1e3 * (1 - picp)
    return picp, 0.9, ksd * np.exp(rng.normal(0, 0.1))


def points(configs, space, agree, rng):
    """Where each configuration lies; HMC is at the origin."""
    found = []
    for c in configs:
        k = position(c)
        if space == "weights" and agree:
            x = [1 + k, 0.1 * len(c.method)]
        elif agree:
            x = rng.uniform(2, 9, 2) / (100 if c.method == "ensemble" else 1)
        else:  # the same jumble in both spaces, and another for each problem
            x = np.random.default_rng(int(c.name[-8:], 16)).uniform(2, 9, 2)
            x /= 100 if c.method == "psgld" else 1
        found.append([0, 0] if c.method == "hmc" else x)
    return found


def entry(picp, q2, ksd):
    bits = np.packbits(np.arange(200) < round(200 * picp)).tobytes().hex()
    scores = {"q2": q2, "inside": bits}
    return {"diverged": False, "latent": scores, "ksd": [ksd] * len(LENGTHSCALES)}


def world(fit, sets=12, **grid):
    rng, agree, records = np.random.default_rng(0), fit is as_the_slides_say, {}
    for problem in PROBLEMS:
        plan = expand({"problem": problem, "datasets": sets if problem == "af1" else 1} | grid)
        for c, count in plan.items():
            records[c.name] = {"study": "bnn", "revision": REVISION, "config": asdict(c)} | {
                "cuts": c.cuts(),
                "metrics": {"diverged": 0},
                "sets": {str(j): entry(*fit(c, rng)) for j in range(count)},
            }
        records[problem] = {"study": "bnn-comparison", "lengthscale": 1.0}
        records[problem]["config"] = {"problem": problem, "minibatches": "fresh"}
        for space in ("weights", "functions"):
            configs = [c for c in plan if (space, c.method) != ("weights", "dropout")]
            x = points(configs, space, agree, rng)
            records[problem][space] = {"runs": [c.name for c in configs], "mmd": cdist(x, x)}
    weight = {"truth": 0.25, "plain": [0.5, 0.55, 0.6] if agree else [0.25, 0.25, 0.3]}
    head = {"study": "ksd", "revision": 1, "config": {"seed": 0}}
    return records | {"ksd": head | {"weight": weight}}


def verdicts(records, numbers=range(1, 17)):
    table = claims_table(records)
    frozen = table.claim.str.contains("frozen")
    assert set(table.verdict[frozen]) == {"not run"}
    found = {int(row.claim.split(".")[0]): row.verdict for row in table[~frozen].itertuples()}
    return {number: found[number] for number in numbers}


@pytest.mark.parametrize(
    ("fit", "verdict"), [(as_the_slides_say, "confirmed"), (the_opposite, "contradicted")]
)
def test_all_sixteen_come_out_both_ways(fit, verdict):
    assert verdicts(world(fit)) == dict.fromkeys(range(1, 17), verdict)


def test_table_2_is_judged_on_both_of_its_halves():
    def printed(c, rng, lower=0):
        """The most accurate step is the first, and the others cover as the best MCP does."""
        row = published_scores().get(series_label(c.method, c.cycle or c.dropout))
        if not row:
            return 0.5, 0.5, 1
        if position(c) == 0:
            return float(row["mcp_at_best_q2"]) - lower * (c.method == "sgld"), 0.99, 1
        return float(row["best_mcp"]), 0.9, 1

    assert verdicts(world(printed, sets=3), [17]) == {17: "confirmed"}
    assert verdicts(world(partial(printed, lower=0.2), sets=3), [17]) == {17: "contradicted"}


def test_cycles_that_only_halve_the_step_change_nothing_at_an_equal_mean_step():
    def by_mean_step(c, rng):
        share = (1 + 1 / c.cycle) / 2 if c.cycle else 1
        return min(2.1 + 0.1 * np.log(share * (c.step_size or 1)), 1), 0.9, 1

    table = claims_table(world(by_mean_step, sets=3))
    evidence = table.evidence[table.claim.str.startswith("3. ")].iloc[0]
    changes = [float(number) for number in re.findall(r"[+-]\d\.\d+", evidence)]
    assert changes == pytest.approx([-0.066, -0.066, 0, 0], abs=0.004)


def test_one_training_set_settles_only_what_needs_no_interval():
    found = verdicts(world(the_opposite, sets=1))
    assert [n for n in found if found[n] != "inconclusive"] == [9, 10, 11, 12, 16]


@pytest.mark.parametrize("cut", [{"steps": "4, 7"}, {"iterations": 100}], ids=str)
def test_a_demonstration_gets_no_verdict(cut):
    found = verdicts(world(the_opposite, sets=3, **cut))
    assert [n for n in found if found[n] != "not run"] == [16]


def test_a_missing_fit_and_a_run_off_the_grid_change_no_verdict():
    records = world(the_opposite)
    del records[configure(method="sgld-cv").name]["sets"]["4"]
    stray, first = configure(step_size=3e-6), {"0": entry(0.5, 0.9, 1)}
    records[stray.name] = records[configure().name] | {"config": asdict(stray), "sets": first}
    assert set(verdicts(records).values()) == {"contradicted"}


def test_a_small_ensemble_cannot_contradict_claim_4():
    records = world(as_the_slides_say, sets=3)
    ensembles = [r for r in records.values() if r["config"].get("method") == "ensemble"]
    for record in ensembles:
        record["sets"] = {j: entry(0.5, 0.99, 10) for j in record["sets"]}
    assert verdicts(records)[4] == "contradicted"
    for record in ensembles:
        record["cuts"] = {"samples": 20}
    assert verdicts(records)[4] == "inconclusive"


def test_claim_10_is_contradicted_by_two_problems_with_full_ensembles():
    records = world(the_opposite, sets=1)
    for small, verdict in [
        ("af1", "contradicted"),
        ("af4", "contradicted"),
        ("af2", "inconclusive"),
    ]:
        for config in expand({"problem": small, "method": "ensemble"}):
            records[config.name]["cuts"] = {"samples": 20}
        assert verdicts(records, [10]) == {10: verdict}
