import io

import pytest
import torch
from recipes.agreement import assert_same, derivatives, no_fallback

from portnb.recipes.sparse import SparseByIndex, sparse_getitem, sparse_reshape

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")
MATRIX = torch.tensor([[0.0, 2, 0], [0, 0, 0], [3, 0, 4], [0, 5, 0]])
STACK = torch.stack([MATRIX, MATRIX.flip(0), -MATRIX])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("product", [torch.sparse.mm, torch.spmm, torch.mm, torch.matmul])
@pytest.mark.parametrize("matrix", [MATRIX, MATRIX * 0])
def test_it_stands_in_for_a_sparse_tensor(layout, product, matrix):
    stand_in, x = SparseByIndex.of(matrix.to_sparse(layout=layout)), torch.randn(3, 2)
    assert_same(derivatives(lambda x: product(stand_in, x), [x], 2), derivatives(matrix.mm, [x], 2), 1e-4)
    assert_same([stand_in.T.to_dense()], [matrix.T])


def test_gradients_reach_the_values_of_the_original():
    values = torch.tensor([1.0, 2, 3], requires_grad=True)
    matrix = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], values, (2, 2))
    (SparseByIndex.of(matrix) @ torch.tensor([10.0, 20])).sum().backward()
    assert values.grad.tolist() == [10, 20, 10]


def test_a_graph_too_large_to_be_dense_runs_on_xla(xla):
    nodes = 200_000
    graph = torch.sparse_coo_tensor(torch.randint(nodes, (2, 1000)), torch.rand(1000), (nodes, nodes))
    x = torch.randn(nodes, 2)
    with no_fallback():
        got = torch.sparse.mm(SparseByIndex.of(graph).to(xla), x.to(xla))
    assert_same([got], [torch.sparse.mm(graph, x)], 1e-5)


def test_a_buffer_moves_with_its_model_and_checkpoints_stay_ordinary(xla):
    layer = torch.nn.Module()
    layer.register_buffer("graph", MATRIX.to_sparse())
    model = SparseByIndex.replace_in(torch.nn.Sequential(layer)).to(xla)
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    saved.seek(0)
    assert torch.equal(torch.load(saved)["0.graph"].to_dense(), MATRIX)
    model.load_state_dict({"0.graph": (MATRIX + 1).to_sparse()})
    assert_same([layer.graph @ torch.eye(3).to(xla)], [MATRIX + 1])


def test_what_it_cannot_do_is_refused():
    stand_in = SparseByIndex.of(MATRIX.to_sparse())
    with pytest.raises(NotImplementedError, match="no sin"):
        torch.sin(stand_in)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        stand_in @ torch.ones(4, 2)
    with pytest.raises(NotImplementedError, match="one matrix"):
        SparseByIndex.of(STACK.to_sparse())


@pytest.mark.parametrize(
    "index",
    [
        slice(1, 9),
        slice(0, 0),
        -1,
        (slice(None), slice(0, 4, 2)),
        (..., 1),
        [2, 0, 2],
        (0, [1, 3]),
        (0, slice(None), [2, 1]),
        torch.tensor([True, False, True]),
        (0, 2, 2),
    ],
)
def test_indexing_equals_dense_indexing(index):
    assert torch.equal(sparse_getitem(STACK.to_sparse(), index).to_dense(), STACK[index])


@pytest.mark.parametrize("shape", [(-1, 12), ((6, 6),), (-1,)])
def test_reshaping_equals_dense_reshaping(shape):
    reshaped = sparse_reshape(STACK.to_sparse(), *shape)
    assert reshaped.is_sparse and torch.equal(reshaped.to_dense(), STACK.view(*shape))


def test_sums_and_scaling():
    stand_in, scale = SparseByIndex.of(MATRIX.to_sparse()), torch.arange(4.0)[:, None]
    got = [torch.sparse.sum(stand_in), torch.sparse.sum(stand_in, 0), stand_in.sum([-1])]
    assert_same(got, [MATRIX.sum(), MATRIX.sum(0), MATRIX.sum(1)])
    assert_same([(2 * stand_in * scale).transpose(0, 1).to_dense()], [(2 * MATRIX * scale).T])
