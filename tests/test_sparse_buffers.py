"""A model that holds a sparse matrix."""

import pytest
import torch
from torch import nn

from ngld_nb import Batch, Posterior, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Smoothing(nn.Module):
    """A graph network that keeps its links as a buffer."""

    def __init__(self, links):
        super().__init__()
        self.register_buffer("links", links)
        self.first, self.last = nn.Linear(3, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.links @ self.first(x).relu())


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("method", ["langevin", "laplace"])
@pytest.mark.parametrize("is_built", [False, True])
def test_a_graph_kept_as_a_sparse_buffer(is_built, method, layout, tmp_path):
    links = (torch.eye(100) + torch.eye(100).roll(1, 0)).to_sparse(layout=layout) * 0.5
    x = torch.randn(100, 3)
    y = ((links @ x)[:, 0] > 0).long()
    seen = Batch(x, y.masked_fill(torch.arange(100) >= 70, -100))
    options = {"method": method, "steps": 300, "chains": 2, "samples": 10, "progress": False}
    make = Smoothing(links) if is_built else lambda: Smoothing(links.clone())
    post = fit(make, seen, folder=tmp_path / "run", **options)
    probs = post.predict(Batch(x)).probs
    assert (probs.argmax(1) == y)[70:].float().mean() > 0.8
    post.save(tmp_path / "saved.pt")
    again = Posterior.load(tmp_path / "saved.pt", Smoothing(links))
    torch.testing.assert_close(again.predict(Batch(x)).probs, probs)
