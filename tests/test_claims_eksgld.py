"""Every criterion of the article comes out both ways, on made-up results."""

import copy
from collections import defaultdict
from dataclasses import asdict

import numpy as np

from ngld_nb.studies.eksgld.arms import SETTINGS, group, published_row
from ngld_nb.studies.eksgld.claims import claims_table
from ngld_nb.studies.eksgld.config import REVISION, configure
from ngld_nb.studies.eksgld.recipes import METHODS

MODELS = {"lenet4": "mnist", "lenet5": "cifar10", "resnet18": "cifar10", "resnet18w16": "cifar10"}
ERRORS = ("nll", "ece", "mce", "oe", "released_sce", "released_tace")


def ranks(order):
    """1 for the first method, down to 0 for the last."""
    return dict(zip(order.split(), np.linspace(1, 0, 6), strict=True))


def record(model, method, seed, good, calm, sign, accuracy=None):
    """`good` sets a method's test scores, `calm` its robustness, and `sign` the trends."""
    q, r, tau = good[method], calm[method], np.arange(11) / 10
    accuracy = accuracy or 0.2 + 0.5 * q
    errors = dict.fromkeys(ERRORS, 0.4 - 0.3 * q)
    entropy = 1 - sign * 0.5 * q
    metrics = errors | {"accuracy": accuracy, "auc_mu": 0.9 + 0.05 * q, "entropy": entropy}
    turned = 0.02 + 0.15 * r if sign > 0 else 0.75 + 0.2 * r
    kept = accuracy + sign * tau * (0.1 + 0.15 * r)
    curves = {
        "rotation": {
            "accuracy": [accuracy, *[turned] * 6],
            "ece": [errors["ece"], *[(0.9 - 0.4 * r) * (1 if sign > 0 else 0.1)] * 6],
        },
        "thresholds": {
            "accuracy": kept.tolist(),
            "count": [2000 + 6000 * q] * 11,
            "ood_count": [8000 - 6000 * r] * 11,
        },
    }
    return {"study": "eksgld", "revision": REVISION, "status": "finished", "changes": {}} | {
        "config": asdict(configure(MODELS[model], model, method, seed=seed)),
        "options": {},
        "metrics": metrics | {"ood_entropy": entropy + sign * 0.2},
        "last": curves,
        "history": [{"seconds": 10 + q, "accuracy": accuracy}] * 10,
    }


def verdicts(records):
    table = claims_table(group(records))
    return dict(zip(table.claim, table.verdict, strict=True))


def world(good, calm, sign=1, seeds=2, models=MODELS):
    return [
        record(model, method, seed, ranks(good), ranks(calm), sign)
        for model in models
        for method in METHODS
        for seed in range(seeds)
    ]


GOOD = "eksgld psgld asgld sgd ksgld sgld"
WORLDS = [
    (GOOD, "sgld sgd asgld psgld eksgld ksgld"),
    (GOOD, "sgld eksgld asgld psgld ksgld sgd"),
    (GOOD, "ksgld sgld sgd asgld eksgld psgld"),
    ("ksgld sgld sgd asgld psgld eksgld", "sgd asgld psgld sgld ksgld eksgld"),
    ("sgld sgd asgld psgld ksgld eksgld", "psgld eksgld ksgld sgd asgld sgld"),
    ("sgd asgld sgld psgld ksgld eksgld", "sgd asgld psgld sgld ksgld eksgld"),
    ("sgld ksgld sgd asgld psgld eksgld", "eksgld psgld ksgld sgd asgld sgld", -1),
]


def test_every_claim_comes_out_both_ways():
    published = world(*WORLDS[0], models=list(MODELS)[:3])
    for run in published:
        row = published_row(run["config"]["model"], run["config"]["method"])
        run["metrics"]["accuracy"] = float(row["accuracy_pct"]) / 100
    failing = world(*WORLDS[0])
    for run in failing[::12]:
        run["metrics"]["accuracy"] = 0.1
    seen = defaultdict(set)
    for records in [published, failing, *(world(*w) for w in WORLDS)]:
        for claim, verdict in verdicts(records).items():
            seen[claim.replace(", post hoc", "")].add(verdict)
    assert len(seen) > 60
    assert {c: v for c, v in seen.items() if not v >= {"confirmed", "contradicted"}} == {}


def test_the_seeds_spread_makes_a_lead_inconclusive():
    claim = "Abstract, Figure 1: EKSGLD is the most accurate. [CIFAR-10, LeNet-5]"
    records = world(*WORLDS[0], seeds=3, models=["lenet5"])
    assert verdicts(records)[claim] == "confirmed"
    for run, change in zip(records[-3:], (-0.08, 0, 0.08), strict=True):
        run["metrics"]["accuracy"] += change
    assert verdicts(records)[claim] == "inconclusive"


def test_neither_a_stand_in_nor_a_reduced_run_decides_a_claim():
    reduced = [r | {"changes": {"epochs": 2}} for r in world(*WORLDS[0], models=["resnet18"])]
    found = verdicts(reduced + world(*WORLDS[0], models=["resnet18w16"]))
    assert all((v == "not run") != (SETTINGS["resnet18w16"] in c) for c, v in found.items())


def test_a_diverged_run_is_a_result():
    records = world(*WORLDS[0], seeds=1, models=["resnet18"])
    records[1] = records[1] | {"status": "diverged", "metrics": {}}
    table = claims_table(group(records))
    table = table[table.claim.str.contains("CIFAR-10, ResNet-18]")].set_index("claim")
    assert "not run" not in set(table.verdict)
    assert table.evidence.str.endswith("SGLD diverged in 1 of 1.").all()
    assert "diverged run scores 10%" in table.filter(like="reproduce", axis=0).evidence.item()
    assert table.filter(like="SGLD fails", axis=0).verdict.tolist() == ["confirmed"]
    assert table.filter(like="by NLL", axis=0).verdict.tolist() == ["inconclusive"]


def test_the_evidence_names_a_run_that_ended_at_chance():
    records = world(*WORLDS[0], models=["lenet4"])
    assert not claims_table(group(records)).evidence.str.contains("chance").any()
    records[2]["metrics"]["accuracy"] = 0.1135
    table = claims_table(group(records)).query("verdict != 'not run'")
    table = table[~table.claim.str.contains("post hoc")]
    assert len(table) and table.evidence.str.endswith("SGLD ended at chance in 1 of 2.").all()


def test_the_post_hoc_reading_takes_the_runs_that_trained():
    records = world(*WORLDS[0], seeds=3, models=["lenet4"])
    records[12] = records[12] | {"status": "diverged", "metrics": {}}  # one of KSGLD's
    slower = [copy.deepcopy(run) | {"changes": {"lr": 0.15}} for run in records[3:6]]
    for collapsed, run in zip(records[3:6], slower, strict=True):  # SGLD
        collapsed["metrics"]["accuracy"] = 0.1135
        run["config"]["lr"] = 0.15
    found = verdicts(records + slower)
    claim = "Abstract: EKSGLD is better calibrated, by NLL. [MNIST, LeNet-4{}]"
    assert [found[claim.format(r)] for r in ("", ", post hoc")] == ["inconclusive", "confirmed"]
    assert found["Table 2: every method trains. [MNIST, LeNet-4]"] == "contradicted"


def test_the_evidence_says_whose_uncertainty_is_assumed():
    records = world(*WORLDS[0], seeds=3, models=["lenet5"])
    fewer = [r for r in records if r["config"]["method"] != "sgld" or not r["config"]["seed"]]
    for found, words in [
        (records, ". 3 seeds."),
        (fewer, ". 1 to 3 seeds; the uncertainty is assumed for SGLD."),
        (records[::3], ". One seed, so the uncertainty is assumed."),
    ]:
        table = claims_table(group(found)).set_index("claim")
        claim = "Abstract, Figure 1: EKSGLD is the most accurate. [CIFAR-10, LeNet-5]"
        assert table.evidence[claim].endswith(words)


def test_one_seeds_swings_leave_a_close_lead_open():
    claim = "Abstract, Figure 1: EKSGLD is the most accurate. [CIFAR-10, LeNet-5]"
    records = world(*WORLDS[0], seeds=1, models=["lenet5"])
    assert verdicts(records)[claim] == "confirmed"
    history = records[2]["history"]  # of pSGLD, which is 10 points behind
    history[-2] = history[-2] | {"accuracy": history[-1]["accuracy"] - 0.1}
    assert verdicts(records)[claim] == "inconclusive"


def test_a_few_kept_images_decide_nothing():
    records = world(*WORLDS[0], seeds=1, models=["lenet5"])
    curves = records[1]["last"]["thresholds"]
    curves["count"][5:], curves["accuracy"][5:] = [1] * 6, [0.0] * 6
    claim = "Figure 2: accuracy rises with the threshold. [CIFAR-10, LeNet-5]"
    assert verdicts(records)[claim] == "inconclusive"
