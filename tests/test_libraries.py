"""`fit` on models from timm, transformers with PEFT and PyTorch Geometric, and on a U-Net.

All are small and random, so nothing is downloaded.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pytest
import timm
import torch
from forking import execute
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

from ngld_nb import Batch, Posterior, fit

IGNORED = -100


@dataclass
class Task:
    """`build` makes a new random model. `least` is the held-out accuracy to reach."""

    build: Callable[[], nn.Module]
    data: Any
    x_test: Any
    y_test: Tensor
    least: float
    options: dict[str, Any] = field(default_factory=dict)


def resnet():
    """Which of three channels is the brightest?"""
    y = torch.randint(3, (300,))
    x = torch.randn(300, 3, 16, 16) + 3 * torch.eye(3)[y, :, None, None]

    def build():
        return timm.create_model("resnet18", num_classes=3, channels=(16, 16, 32, 32))

    return Task(build, (x[:200], y[:200]), x[200:], y[200:], 0.9, {"params": "last_layer"})


def logits(model, inputs):
    return model(**inputs).logits


def adapter():
    """Does a sentence hold "good" or "bad"? The head is frozen, so the adapter must learn it."""
    fillers = ["the", "a", "film", "book", "was", "is", "very", "quite"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good", *fillers]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    y, sentences = torch.randint(2, (300,)), []
    for label in y:
        some = [fillers[index] for index in torch.randint(8, (int(torch.randint(1, 4, ())),))]
        sentences.append(" ".join([*some, ("bad", "good")[label]]))
    train, test = (
        tokenizer(part, padding=True, return_tensors="pt")
        for part in (sentences[:200], sentences[200:])
    )

    def build():
        config = BertConfig(
            vocab_size=5000,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            initializer_range=0.15,
        )
        lora = LoraConfig(r=2, target_modules=["query", "value"])
        return get_peft_model(BertForSequenceClassification(config), lora)

    return Task(build, (train, y[:200]), test, y[200:], 0.9, {"forward": logits})


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(3, 8), GCNConv(8, 3)

    def at_nodes(self, x, edges):
        return self.second(self.first(x, edges).relu(), edges)

    def forward(self, x, edges, nodes):
        return self.at_nodes(x, edges)[nodes]


class MaskedGCN(GCN):
    def forward(self, graph, mask):
        return self.at_nodes(graph.x, graph.edge_index)[mask]


class PooledGCN(GCN):
    def forward(self, graphs):
        return global_mean_pool(self.at_nodes(graphs.x, graphs.edge_index), graphs.batch)


def communities(y):
    """A graph whose edges join nodes of one class. A node's own features say little."""
    joined = (torch.rand(len(y), len(y)) < 0.15) & (y[:, None] == y)
    edges = (joined | joined.T).nonzero().T
    return Data(x=torch.eye(3)[y] + torch.randn(len(y), 3), edge_index=edges)


def nodes():
    y = torch.arange(150) % 3
    graph, train, test = communities(y), torch.arange(75), torch.arange(75, 150)
    data = Batch((graph.x, graph.edge_index, train), y[train])
    return Task(GCN, data, Batch((graph.x, graph.edge_index, test)), y[test], 0.9)


def data_object():
    y = torch.arange(150) % 3
    graph, train = communities(y), torch.arange(150) < 75
    return Task(MaskedGCN, Batch((graph, train), y[train]), Batch((graph, ~train)), y[~train], 0.9)


def graph_loader():
    y = torch.arange(120) % 3
    graphs = [communities(label.repeat(int(torch.randint(12, 20, ())))) for label in y]
    for graph, label in zip(graphs, y, strict=True):
        graph.y = label[None]
    train = GraphLoader(graphs[:60], batch_size=30, shuffle=True)
    return Task(PooledGCN, train, GraphLoader(graphs[60:], batch_size=25), y[60:], 0.9)


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.merge = block(1, 4), block(4, 8), block(8, 4)
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(4, 3, 1)

    def forward(self, x):
        fine = self.down(x)
        coarse = self.up(self.bottom(nn.functional.max_pool2d(fine, 2)))
        return self.head(self.merge(torch.cat([fine, coarse], 1)))


def unet():
    """A bright and a dark square on noise. The commonest label has under 70% of the pixels."""
    y = torch.zeros(64, 12, 12, dtype=torch.long)
    for image in y:
        for label in (1, 2):
            top, left = torch.randint(7, (2,))
            image[top : top + 6, left : left + 6] = label
    x = torch.tensor([0.0, 1.0, -1.0])[y][:, None] + 0.5 * torch.randn(64, 1, 12, 12)
    y[torch.rand(y.shape) < 0.2] = IGNORED
    return Task(UNet, (x[:32], y[:32]), x[32:], y[32:], 0.88, {"batch_size": 16})


TASKS = [resnet, adapter, nodes, data_object, graph_loader, unet]


@cache
def fitted(make_task):
    """The task, the module that `fit` was given, a copy made before that, and the posterior."""
    torch.manual_seed(0)
    task = make_task()
    model = task.build().train()
    before = copy.deepcopy(model)
    post = fit(model, task.data, chains=2, steps=300, samples=10, progress=False, **task.options)
    return task, model, before, post


@pytest.mark.parametrize("make_task", TASKS)
def test_it_learns_the_task(make_task):
    task, _, _, post = fitted(make_task)
    assert post.predict(task.x_test).report(task.y_test)["accuracy"] > task.least
    assert post.run["warnings"] == []


@pytest.mark.parametrize("make_task", TASKS)
def test_the_given_module_is_unchanged(make_task):
    _, model, before, _ = fitted(make_task)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    for weight, earlier in zip(model.parameters(), before.parameters(), strict=True):
        assert weight.grad is None and weight.requires_grad == earlier.requires_grad


@pytest.mark.parametrize("make_task", TASKS)
def test_a_new_model_predicts_the_same_from_the_file(make_task, tmp_path):
    task, _, _, post = fitted(make_task)
    post.save(tmp_path / "post.pt")
    loaded = Posterior.load(tmp_path / "post.pt", task.build(), forward=task.options.get("forward"))
    assert loaded.predict(task.x_test).probs.equal(post.predict(task.x_test).probs)


@pytest.mark.parametrize(("make_task", "sampled"), [(resnet, "fc."), (adapter, "lora_")])
def test_the_backbone_is_frozen_and_stored_once(make_task, sampled, tmp_path):
    _, model, _, post = fitted(make_task)
    start, last = model.state_dict(), post.model.state_dict()
    moved = [name for name in start if not start[name].equal(last[name])]
    assert moved == [name for name in start if sampled in name]

    post.save(tmp_path / "post.pt")
    once = sum(tensor.nbytes for tensor in start.values())
    assert len(post) == 20 and once < (tmp_path / "post.pt").stat().st_size < 1.5 * once


def test_a_unet_predicts_every_pixel_of_an_image_alone_as_in_a_batch():
    task, _, _, post = fitted(unet)
    together = post.predict(task.x_test)
    assert together.probs.shape == (32, 3, 12, 12) and together.entropy.shape == (32, 12, 12)
    torch.testing.assert_close(post.predict(task.x_test[:1]).probs, together.probs[:1])


def test_run_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    small = {"tiny": "true", "steps": 200}
    execute("run_libraries", tmp_path, data="unused", out=".", **small)
    assert not (tmp_path / "unused").exists()
    scores = json.loads((tmp_path / "libraries/scores.json").read_text())
    assert list(scores) == ["images", "text", "graph", "pixels"]
    for task, rows in scores.items():
        assert rows["posterior"]["accuracy"] > 0.8, task
