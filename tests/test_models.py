"""EKSGLD on layers of any shape, on whole networks, and under Lightning."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ngld_nb import Posterior
from ngld_nb.optim import EKSGLD, Cyclical
from ngld_nb.preconditioners.layers import by_position, join, patches

DIGITS = load_digits()
X, Y = torch.tensor(DIGITS.images / 16).float()[:, None], torch.tensor(DIGITS.target)
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@st.composite
def layers(draw):
    """A linear or convolutional layer, and a batch for it."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    small, bias, axes = st.integers(1, 3), draw(st.booleans()), draw(st.integers(0, 3))
    rows, inputs, outputs = draw(small), draw(small), draw(small)
    if not axes:
        shape = rows, *draw(st.lists(small, max_size=2)), inputs
        return nn.Linear(inputs, outputs, bias).double(), torch.randn(shape).double()
    kernel, dilation, stride, extra = (draw(st.tuples(*[small] * axes)) for _ in range(4))
    padding = draw(st.sampled_from(["same", "valid"]) | st.tuples(*[st.integers(0, 2)] * axes))
    mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        inputs,
        outputs,
        kernel,
        1 if padding == "same" else stride,
        padding,
        dilation,
        1,
        bias,
        mode,
    )
    sizes = [d * (k - 1) + e + 2 for d, k, e in zip(dilation, kernel, extra, strict=True)]
    return layer.double(), torch.randn(rows, inputs, *sizes).double()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@seeded
@given(layers())
def test_patches_times_weights_are_the_output(case):
    layer, x = case
    found = patches(layer, x, layer.bias is not None) @ join([*layer.parameters()]).T
    torch.testing.assert_close(found, by_position(layer, layer(x)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@seeded
@given(layers(), st.booleans())
def test_scalings_are_the_squared_per_example_gradients(case, inplace):
    layer, x = case
    model = nn.Sequential(layer, nn.LeakyReLU(0.3, inplace), nn.Flatten())
    losses = model(x).sin().sum(1)
    G = [join(torch.autograd.grad(v, layer.parameters(), retain_graph=True)) for v in losses]
    sampler = EKSGLD(model, num_data=10)
    model(x).sin().sum(1).mean().backward()
    sampler.step()
    fields = sampler.state_dict()["blocks"][0]["fields"]
    rotated = fields["left"].T @ torch.stack(G) @ fields["right"]
    torch.testing.assert_close(fields["curvature"], rotated.square().mean(0))


def resnet():
    """The first two stages. The last two have factors of up to 4,608 rows, and take minutes."""
    model = torchvision.models.resnet18()
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 10)
    return nn.Sequential(nn.Conv2d(1, 3, 1), model)


def depthwise():
    def block(inputs, outputs):
        spatial = nn.Conv2d(inputs, inputs, 3, 2, 1, groups=inputs, bias=False)
        return spatial, nn.BatchNorm2d(inputs), nn.ReLU6(True), nn.Conv2d(inputs, outputs, 1)

    stem = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(True)
    return nn.Sequential(*stem, *block(16, 32), *block(32, 32), nn.Flatten(), nn.Linear(128, 10))


class Transformer(nn.Module):
    """Each row of an image is a token."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(8, 32), nn.Embedding(8, 32)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[:, 0]) + self.position(torch.arange(8))).mean(1))


@pytest.mark.parametrize(("make", "steps"), [(resnet, 60), (depthwise, 150), (Transformer, 300)])
def test_the_defaults_train(make, steps):
    """At temperature 1, on 1,500 images. Guessing would score 10%."""
    model = make()
    sampler, post = EKSGLD(model, num_data=1500), Posterior(model)
    post.attach(sampler, every=5, start=steps // 2)
    before = [p.clone() for p in model.parameters()]
    for batch in torch.randint(1500, (steps, 64)):
        sampler.zero_grad()
        F.cross_entropy(model(X[batch]), Y[batch]).backward()
        sampler.step()
    assert post.predict(X[1500:]).report(Y[1500:])["accuracy"] > 0.7
    assert not any(a.equal(b) for a, b in zip(model.parameters(), before, strict=True))
    assert set(sampler.preconditioners().values()) == {"kronecker", "diagonal"}


class Lit(lightning.LightningModule):
    def __init__(self, whole):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.whole = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), whole
        self.post = Posterior(self.net)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        model = self if self.whole else self.net
        sampler = EKSGLD(model, num_data=400, momentum=0.5, update_every=3, seed=0)
        self.post.attach(sampler, every=4)
        return [sampler], [{"scheduler": Cyclical(sampler, 4), "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [False, True])
def test_lightning_takes_the_same_steps_as_a_plain_loop(whole, tmp_path):
    """With accumulation, validation passes, a scheduler, and a stop and a restart halfway."""
    loader = DataLoader(TensorDataset(X[:400], Y[:400]), batch_size=50)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    checkpoint = None
    for epochs in (1, 3):
        module = Lit(whole)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, **quiet
        )
        trainer.fit(module, loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")

    plain = Lit(whole=False)
    (sampler,), (schedule,) = plain.configure_optimizers()
    for step, batch in enumerate([*loader] * 3, 1):
        (plain.training_step(batch, 0) / 2).backward()
        if step % 2 == 0:
            sampler.step()
            sampler.zero_grad()
            schedule["scheduler"].step()
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert (len(module.post), len(plain.post)) == (2, 3)
