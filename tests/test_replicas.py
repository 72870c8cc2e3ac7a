"""The samplers under DistributedDataParallel, in two processes on the loopback interface."""

import copy
import os
import socket
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ngld_nb.optim import ASGLD, EKSGLD, KSGLD, PSGLD, SGHMC, SGLD, SGNHT

SAMPLERS = {kind.__name__: kind for kind in (SGLD, PSGLD, SGHMC, SGNHT, ASGLD, KSGLD, EKSGLD)} | {
    "sampled": partial(EKSGLD, likelihood="categorical", update_every=2, momentum=0.5),
    "corrected": partial(KSGLD, noise_correction=True, update_every=3, trust_region=0.01),
}
WAYS = ["wrapper", "inside", "resumed"]


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))


def train(model, sampler, batch, steps=6):
    for _ in range(steps):
        sampler.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        sampler.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def replica(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meet").as_uri(), timedelta(seconds=120), 2, rank)
    torch.manual_seed(rank)  # the default seeds differ, and so do the rows and their number
    batch = torch.randn(8 + 3 * rank, 4), torch.randint(3, (8 + 3 * rank,))
    found = {}
    for name, kind in SAMPLERS.items():
        make = partial(kind, lr=0.002, num_data=100)
        for way in WAYS:
            model = network()
            sampler = make(model) if way == "inside" else None
            wrapper = DistributedDataParallel(model)
            sampler = sampler or make(wrapper)
            if way == "resumed":
                train(wrapper, sampler, batch)
                sampler.load_state_dict(make(wrapper).state_dict())  # with a seed of its own
            found[name, way] = train(wrapper, sampler, batch)

    model = network()
    sampler = EKSGLD(model, num_data=100, update_every=1)
    train(model, sampler, batch, steps=1 + 2 * rank)  # a collective call would never return

    model = nn.Sequential(nn.LayerNorm(4))
    options = {"num_data": 100, "noise_correction": True, "seed": 0}
    whole = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)), torch.arange(16) % 4
    single = copy.deepcopy(model)
    found["single"] = train(single, EKSGLD(single, **options), whole)
    wrapper = DistributedDataParallel(model)
    found["halves"] = train(wrapper, EKSGLD(wrapper, **options), [t[rank::2] for t in whole])
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # Gloo's threads can abort the process while Python shuts down


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    with pytest.MonkeyPatch.context() as patch:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        patch.setenv("GLOO_SOCKET_IFNAME", loopback)
        torch.multiprocessing.spawn(replica, [folder], nprocs=2)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_replicas_keep_the_same_bits(ranks):
    cases = [(name, way) for name in SAMPLERS for way in WAYS]
    assert [case for case in cases if not ranks[0][case].equal(ranks[1][case])] == []


def test_the_batch_is_the_rows_of_all_replicas(ranks):
    """The diagonal Fisher and the noise correction both depend on the batch's size."""
    torch.testing.assert_close(ranks[1]["halves"], ranks[1]["single"])
