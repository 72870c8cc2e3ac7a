"""The samplers, the chains and the metrics on a pretended MPS or CUDA device, and off both."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_chains import EVERYTHING, run
from test_optim import each_sampler
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ngld_nb import metrics
from ngld_nb.chains import MLPRegression
from ngld_nb.chains.ensembles import deep_ensemble, dropout_draws
from ngld_nb.chains.laplace import Laplace
from ngld_nb.chains.streams import initial_weights
from ngld_nb.chains.swag import fit_swag

CPU = torch.device("cpu")
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__"}


def place_of(tensor):
    """Where `tensor` pretends to be; `None` if it was made out of sight, as by autograd."""
    return vars(tensor).get("place")


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


class Pretend(TorchFunctionMode):
    """Computes on the CPU, but tracks each tensor's device, and refuses what a real one would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if function == Tensor.device.__get__:
            return place_of(args[0]) or CPU
        tensors = list(tensors_in(*args, *kwargs.values()))
        if name in ("to", "cpu"):
            return self.moved(name, *args, **kwargs)
        places = {place_of(t) for t in tensors if t.ndim or place_of(t) != CPU} - {None}
        assert len(places) < 2 or name in MAY_MIX, f"{name} mixes devices"
        assert name != "numpy" or places <= {CPU}, "numpy() of a tensor that is not on the CPU"
        place = next(iter(places), None) if tensors else CPU
        if name in MAY_MIX:
            place = place_of(args[0])
            assert name == "copy_" or place != CPU or places <= {CPU}, "a device indexes the CPU"
        if kwargs.get("device") is not None:
            place = torch.device(kwargs["device"])
            kwargs["device"] = CPU
        return self.placed(function(*args, **kwargs), place)

    def moved(self, name, tensor, *where, copy=False, **options):
        place = CPU if name == "cpu" else place_of(tensor)
        dtype = tensor.dtype
        for wish in [*where, *options.values()]:
            if isinstance(wish, Tensor):
                place = place_of(wish)
                dtype = wish.dtype
            elif isinstance(wish, torch.dtype):
                dtype = wish
            elif isinstance(wish, str | torch.device):
                place = torch.device(wish)
        return self.placed(tensor.to(dtype, copy=copy or place != place_of(tensor)), place)

    def placed(self, result, place):
        for tensor in tensors_in(result):
            if place is not None:
                assert (place.type, tensor.dtype) != ("mps", torch.float64), "MPS has no float64"
                tensor.place = place
        return result


@pytest.fixture(params=["mps", "cuda"])
def device(request, monkeypatch):
    class Generator(torch.Generator):
        def __new__(cls, device=CPU):
            return super().__new__(cls)

        def __init__(self, device=CPU):
            self.place = torch.device(device)

        @property
        def device(self):
            return self.place

        def get_state(self):
            """Each kind of device has a state of its own length."""
            state = super().get_state()
            return state if self.place == CPU else state[:16]

        def set_state(self, state):
            assert len(state) == len(self.get_state()), "the state is another device's"
            if self.place == CPU:
                super().set_state(state)

    monkeypatch.setattr(torch, "Generator", Generator)
    with Pretend():
        yield torch.device(request.param)


def regression(device):
    x = torch.randn(1, 40, 2, device=device)
    target = MLPRegression(x, x.sum(2), (5,))
    return target, initial_weights(target, 0, std=0.3)


def classifier(device):
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Flatten(), nn.Linear(6, 3))
    for weight in model.parameters():
        weight.place = device
    return model


def train(model, sampler, device):
    x = torch.randint(5, (8, 2), device=device)
    y = torch.randint(3, (8,), device=device)
    for _ in range(5):
        sampler.zero_grad()
        F.cross_entropy(model(x), y).backward()
        sampler.step()


def test_the_pretence_refuses_what_a_device_would(device):
    there = torch.ones(2, device=device)
    with pytest.raises(AssertionError, match="mixes devices"):
        there + torch.ones(2)
    with pytest.raises(AssertionError, match="not on the CPU"):
        there.numpy()
    with pytest.raises(AssertionError, match="no float64"):
        there.to("mps").double()


@pytest.mark.parametrize("method", EVERYTHING)
def test_chains_stay_on_their_device(method, device):
    draws = run(method, *regression(device), 1e-5, length=6)
    assert draws.device == device and draws.isfinite().all()


def test_the_baselines_work_in_float64_where_there_is_one(device):
    target, w = regression(device)
    rng = np.random.default_rng(0)
    members = deep_ensemble(target, 3, lr=0.01, epochs=1)
    assert dropout_draws(target, w[0], 0.1, 2, rng).device == members.device == device
    laplace = Laplace(target, w[0])
    results = [laplace.draw(2, rng), *laplace.predict(target.x[0]), fit_swag(members).draw(2, rng)]
    home = CPU if device.type == "mps" else device
    assert {(t.dtype, t.device) for t in results} == {(torch.float64, home)}


def test_metrics_read_from_a_device(device):
    probs = torch.randn(9, 3, device=device).softmax(1)
    labels = torch.arange(9, device=device) % 3
    assert metrics.auc_mu(probs, labels) == metrics.auc_mu(probs.cpu(), labels.cpu())
    assert metrics.mmd(probs, probs) == 0


@each_sampler
def test_a_float64_state_from_the_cpu_continues_on_a_device(make, device):
    double = classifier(CPU).double()
    first = make(double)
    train(double, first, CPU)
    ends = []
    for seed in (1, 2):  # the saved state decides the noise, and the new sampler's seed does not
        torch.manual_seed(0)
        model = classifier(device)
        sampler = make(model, seed=seed)
        sampler.load_state_dict(first.state_dict())
        train(model, sampler, device)
        ends.append(model[2].weight)
    assert torch.equal(*ends)


@each_sampler
def test_work_on_the_cpu_leaves_an_unusable_gpu_alone(make, monkeypatch):
    """With an old driver, torch counts a GPU that it cannot start."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    model = classifier(CPU)
    sampler = make(model)
    train(model, sampler, CPU)
    sampler.load_state_dict(sampler.state_dict())
    run("sgld", *regression(CPU), 1e-5)
