"""`fit` on a pretended GPU, beside one that cannot be used, and within its memory."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import X, Y, mlp, quick
from test_pretend_devices import device, place_of  # noqa: F401
from torch import nn

from ngld_nb import Posterior

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # runs of 100 steps


@pytest.mark.parametrize(
    ("outputs", "y", "options"),
    [
        (2, Y, {"batch_size": 50}),
        (2, Y, {"method": "hmc", "params": "last_layer"}),
        (2, Y, {"method": "map", "validation": (X, Y)}),
        (2, Y, {"method": "ensemble"}),
        (2, Y, {"method": "dropout"}),
        (1, X[:, 0].double(), {"likelihood": "gaussian", "method": "laplace"}),
        (1, X[:, 0].double(), {"likelihood": "gaussian", "method": "swag"}),
        (1, X[:, 0].double(), {"likelihood": "gaussian"}),
        (2, X[:, 0].double(), {"likelihood": "heteroscedastic"}),
        (1, 900 * Y, {"likelihood": "poisson"}),
    ],
)
def test_no_mixed_devices_and_no_float64(device, outputs, y, options, monkeypatch, tmp_path):  # noqa: F811
    generators = SimpleNamespace(get_rng_state=lambda _: None, set_rng_state=lambda *_: None)
    monkeypatch.setattr(torch, "get_device_module", lambda _: generators)
    places = set()

    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp(4, outputs))
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.place = device
        model.register_forward_pre_hook(lambda _, x: places.add(place_of(x[0])))
        return model

    x, y = X.double().cpu(), y.clone().cpu()
    options = options | {"validation": (x, y)} if "validation" in options else options
    quick(make, (x, y), steps=100, folder=tmp_path, **options)
    post = Posterior.load(tmp_path, make())
    assert post.predict(x).mean.device.type == "cpu" and post.predict(x).report(y)["nll"] < 1e4
    assert places == {device} and post.diagnose(x).verdict


def test_a_fit_on_the_cpu_touches_no_cuda_state(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("_lazy_init", "get_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(name))
    assert quick(mlp, (X, Y)).predict(X).report(Y)["accuracy"] > 0.95


PEAK = """
import re, warnings, numpy as np, torch
from ngld_nb import fit
from ngld_nb.posterior.classes import ClassPrediction

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

def work(rows):
    {prepare}
    before = peak()
    {work}
    return (peak() - before) / x.nbytes

warnings.simplefilter("ignore")
work(2000)
print(work(200_000))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("prepare", "work"),
    [
        (
            "x = np.random.default_rng(0).random((rows, 200), 'f'); y = x[:, 0] > 0.5",
            "fit(lambda: torch.nn.Linear(200, 2), (x, y), chains=1, steps=100, progress=False)",
        ),
        (
            "x = torch.full((rows, 200), 1 / 200); y = torch.zeros(rows)",
            "ClassPrediction(x, y, y).report(y)",
        ),
    ],
)
def test_the_peak_memory_is_under_two_and_a_half_times_the_data(prepare, work):
    code = PEAK.format(prepare=prepare, work=work)
    extra = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert 1 + float(extra.stdout) < 2.5
