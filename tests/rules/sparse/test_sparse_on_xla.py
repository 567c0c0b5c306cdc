import pytest

GRAPH = """
import torch, torch_xla
from torch import nn
torch.manual_seed(0)
device, n = torch_xla.device(), {n}
links, strength, x = torch.randint(n, (2, 20)), torch.rand(20), torch.randn(n, 3)
adj = torch.sparse_coo_tensor(links, strength, (n, n))
wanted = adj @ x
"""
MODULE = """
class Spread(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        {keep}
    def forward(self, h):
        return torch.sparse.mm(self.matrix, h)
spread, other = Spread(adj).to(device), Spread(adj).to(device)
out = (spread(x.to(device)) + other(x.to(device))) / 2
"""
PRODUCTS = {
    "coo": "a = adj.to(device)\nout = torch.spmm(a, x.to(device))",
    "csr": "a, h = adj.to_sparse_csr().to(device), x.to(device)\nout = a @ h",
    "left on the cpu": "out = torch.sparse.mm(adj, x.to(device))",
    "argument": "def spread(a, h):\n    return a @ h\nout = spread(adj, x.to(device))",
    "built there": "a = torch.sparse_coo_tensor(links.to(device), strength.to(device), (n, n))\n"
    "out = a @ x.to(device)",
    "device keyword": "a = torch.sparse_coo_tensor(links, strength, (n, n), device=device)\n"
    "out = a @ x.to(device)",
    "buffer": MODULE.format(keep='self.register_buffer("matrix", matrix)'),
    "attribute": MODULE.format(keep="self.matrix = matrix"),
}


@pytest.mark.parametrize("n", [8, 200_000])
@pytest.mark.parametrize("cell", PRODUCTS.values(), ids=PRODUCTS)
def test_products_run_on_the_device(cell, n, nb, plain):
    check = "assert out.device.type == 'xla'; torch.testing.assert_close(out.cpu(), wanted)"
    nb.run(GRAPH.format(n=n))
    result = nb.port(cell)
    assert set(result.rules) == {"sparse-on-xla"}
    assert n == 8 or "SparseByIndex" in "".join(nb.cells())
    nb.run(check)
    for source in nb.cells():
        plain.run(source)
    plain.run(check)


def test_huge_features_pass_through_a_linear_layer_without_becoming_dense(nb):
    nb.run(GRAPH.format(n=200_000) + "layer = nn.Linear(n, 2)\nwanted = layer(adj)\nlayer.to(device)")
    nb.port("features = adj.to(device)\nout = layer(features)\ntotal = features.coalesce()._values().sum()")
    nb.run("torch.testing.assert_close((out.cpu(), total.cpu()), (wanted, strength.sum()))")


def test_a_data_set_stays_sparse_and_on_the_cpu(nb):
    nb.run(GRAPH.format(n=8) + "layer = nn.Linear(8, 2).to(device)")
    nb.port("""
        data = adj.to(device)
        parts = []
        for first in range(0, 8, 4):
            parts.append(layer(data[first : first + 4]))
    """)
    nb.run(
        "assert data.is_sparse and torch.cat(parts).cpu().allclose(layer(adj.to_dense().to(device)).cpu())"
    )


def test_a_sparse_parameter_is_explained(nb):
    nb.run(GRAPH.format(n=8) + "model = nn.Module(); model.mask = nn.Parameter(adj)")
    result = nb.port("model.to(device)", fails=True)
    assert "`mask` is sparse" in result.said and result.status == "failed"


TABLE = """
import copy, torch, torch_xla
from torch import nn
device = torch_xla.device()
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.{layer}(6, 3, sparse=True)
    def forward(self, ids):
        return self.words(ids).pow(2).sum()
model = Model()
twin = copy.deepcopy(model)
model.to(device)
optimizer = torch.optim.{optimizer}
batches = torch.tensor([[[0, 1]], [[2, 2]], [[3, 0]]])
"""
TRAIN = """
for ids in batches:
    optimizer.zero_grad()
    model(ids.to(device)).backward()
    optimizer.step()
    torch_xla.sync()
"""


@pytest.mark.parametrize(
    ("layer", "optimizer", "home"),
    [
        ("Embedding", "SGD(model.parameters(), 0.1, momentum=0.9)", "xla"),
        ("Embedding", "Adagrad(model.parameters(), 0.1)", "xla"),
        ("Embedding", "SparseAdam(model.parameters(), 0.1)", "cpu"),
        ("EmbeddingBag", "SparseAdam(model.parameters(), 0.1)", "cpu"),
    ],
)
def test_sparse_embeddings_learn_the_same_weights(layer, optimizer, home, nb, plain):
    check = f"""
        reference = torch.optim.{optimizer.replace("model", "twin")}
        for ids in batches:
            reference.zero_grad(), twin(ids).backward(), reference.step()
        assert model.words.weight.device.type == "{home}"
        torch.testing.assert_close(model.words.weight.cpu(), twin.words.weight, atol=1e-4, rtol=1e-4)
    """
    nb.run(TABLE.format(layer=layer, optimizer=optimizer))
    assert nb.port(TRAIN).rules == ["sparse-gradient"]
    for source in nb.cells():
        plain.run(source)
    plain.run(check)
    nb.run(check)


def test_a_table_that_is_kept_on_the_cpu_is_left_alone(nb):
    nb.run(GRAPH.format(n=8) + "words = nn.Embedding(6, 3, sparse=True)")
    result = nb.port("for ids in links % 6:\n    words(ids).to(device).sum().backward()")
    assert "sparse-gradient" not in result.rules
    nb.run("assert words.weight.grad.is_sparse")


def test_a_single_step_is_repaired_after_it_fails(nb):
    nb.run(TABLE.format(layer="Embedding", optimizer="SparseAdam(model.parameters(), 0.1)"))
    result = nb.port("model(batches[0].to(device)).backward()\noptimizer.step()")
    assert "sparse-gradient" in result.rules
    nb.run("assert (model.words.weight != twin.words.weight).any(1).tolist() == [True] * 2 + [False] * 4")


def test_entries_and_sums_of_a_moved_matrix(nb):
    nb.run(GRAPH.format(n=5))
    nb.port("""
def doubled(a):
    return torch.sparse_coo_tensor(a._indices(), a._values() * 2, a.shape)
first = adj.to(device)
second = adj.to(device)
out = torch.sparse.mm(doubled(first), x.to(device)) + torch.sparse.sum(second, 1).to_dense()[:, None]
""")
    nb.run("torch.testing.assert_close(out.cpu(), 2 * wanted + adj.to_dense().sum(1, keepdim=True))")


def test_a_matrix_from_an_earlier_cell_is_converted_once(nb, plain):
    nb.run(GRAPH.format(n=5))
    result = nb.port("h = x.to(device)\nfor _ in range(2):\n    h = torch.sparse.mm(adj, h)")
    assert result.source.index("to_dense") < result.source.index("for _")
    check = "assert adj.is_sparse; torch.testing.assert_close(h.cpu(), adj @ wanted)"
    for source in [*nb.cells(), check]:
        plain.run(source)
    nb.run(check)


def test_a_matrix_whose_values_change_in_the_loop_is_converted_each_time(nb):
    nb.run(GRAPH.format(n=8))
    nb.port("for _ in range(2):\n    strength *= 2\n    out = torch.sparse.mm(adj, x.to(device))")
    nb.run("torch.testing.assert_close(out.cpu(), wanted * 4)")


def test_a_tensor_that_stays_dense_is_still_a_copy(nb):
    nb.run(GRAPH.format(n=8))
    nb.port("h = x.to(device)\nkept = h.to_sparse()\nh.zero_()")
    nb.run("torch.testing.assert_close(kept.to_dense().cpu(), x)")


def test_zeros_that_could_learn_are_only_offered_a_dense_tensor(nb):
    nb.run(GRAPH.format(n=8))
    cell = "a = torch.eye(8, device=device, requires_grad=True)\ntorch.sparse.mm(a.to_sparse(), x.to(device))"
    assert nb.port(cell, fails=True).status == "offered"


def test_entries_keep_their_order(nb):
    nb.run(GRAPH.format(n=8))
    nb.port("a = torch.sparse_coo_tensor([[2, 0], [0, 1]], [1.0, 2.0]).to(device)\nedges = a._indices()")
    nb.run("assert edges.is_xla and edges.tolist() == [[2, 0], [0, 1]]")
