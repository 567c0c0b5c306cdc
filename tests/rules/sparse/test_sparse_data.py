import pytest

pytestmark = pytest.mark.no_device

DATA = """
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate
torch.manual_seed(0)
table = (torch.rand(6, 4) > 0.5).float()
coo, csr = table.to_sparse(), table.to_sparse_csr()
"""

LOADERS = {
    "csr": "rows = [x for (x,) in DataLoader(TensorDataset(csr), batch_size=4)]",
    "dict samples, made by a function": """
        class Rows(Dataset):
            def __len__(self):
                return 6
            def __getitem__(self, i):
                return {"x": coo[i], "name": str(i)}
        def make(size):
            return DataLoader(Rows(), size)
        loaders = {"train": make(4), "test": make(2)}
        rows = []
        for i, batch in enumerate(loaders["train"]):
            rows.append(batch["x"])
        assert next(iter(loaders["test"]))["name"] == ["0", "1"]
    """,
    "own collate": """
        def collate(samples):
            return default_collate(samples)[0]
        rows = list(DataLoader(TensorDataset(coo), batch_size=4, collate_fn=collate))
    """,
}


@pytest.mark.parametrize("cell", LOADERS.values(), ids=LOADERS)
def test_only_batches_become_dense(cell, nb, plain):
    check = "assert torch.cat(rows).equal(table) and coo.is_sparse"
    for shell in (nb, plain):
        shell.run(DATA)
    assert "Batches of sparse" in plain.attempt(cell).error
    result = nb.port(cell)
    assert result.rules == ["sparse-batch"]
    nb.run(check)
    plain.run(result.source)
    plain.run(check)


def test_a_loader_of_an_earlier_cell_is_fixed_and_a_dense_one_is_not(nb):
    nb.run(DATA)
    nb.run("a = DataLoader(TensorDataset(coo), batch_size=6)\nb = DataLoader(TensorDataset(table))")
    result = nb.port(
        "def first(loader):\n    for (x,) in loader:\n        return x\nx, y = first(a), first(b)"
    )
    assert result.findings[0]["fix"]["diff"].count("collate_fn=dense_batch") == 1
    nb.run("assert x.equal(table) and b.collate_fn is default_collate")


@pytest.mark.parametrize(
    "code",
    [
        "coo[1:5:2]",
        "csr[:3]",
        "coo[[4, 0], 1:]",
        "csr[torch.tensor([2, 1])]",
        "coo.view(2, 12)",
        "torch.reshape(csr, (3, -1))",
        "coo.flatten()",
        "coo.narrow(0, 1, 2)",
        "csr.index_select(0, torch.arange(2))",
    ],
)
def test_slices_and_views_stay_sparse(code, nb):
    nb.run(DATA)
    assert nb.attempt(code).error
    assert nb.port(f"part = {code}").rules == ["sparse-indexing"]
    dense = code.replace("coo", "table").replace("csr", "table")
    nb.run(f"assert part.is_sparse and part.to_dense().equal({dense})")


def test_an_index_that_the_recipe_refuses_is_not_given_to_it(nb):
    nb.run(DATA)
    result = nb.port("part = coo[[0, 1], [1, 2]]")
    assert "sparse_getitem" not in result.source
    nb.run("assert part.equal(table[[0, 1], [1, 2]])")


@pytest.mark.parametrize("layer", ["nn.LayerNorm(4)", "nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))"])
def test_a_dense_layer_gets_a_dense_input(layer, nb):
    nb.run(DATA + f"layer = {layer}")
    assert nb.port("out = layer(coo)").rules == ["sparse-input"]
    nb.run("assert out.allclose(layer(table)) and coo.is_sparse")


def test_a_huge_input_is_explained_and_never_made_dense(nb):
    nb.run(DATA + "huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (200_000, 200_000))")
    result = nb.port("nn.Dropout()(huge)", fails=True)
    assert "160 GB" in result.said and result.findings[0]["fix"] is None


def test_sparse_code_that_works_is_left_alone(nb):
    nb.run(DATA)
    assert nb.port("out = nn.Linear(4, 2)(coo) + (csr @ torch.ones(4, 2))\nrow = coo[1]").rules == []


@pytest.mark.no_device
def test_scipy_rows(nb):
    nb.run("import scipy.sparse, torch\nrows = list(scipy.sparse.identity(4, format='csr'))")
    result = nb.port("batches = list(torch.utils.data.DataLoader(rows, batch_size=2))")
    assert result.rules == ["sparse-batch"]
    nb.run("torch.testing.assert_close(torch.cat(batches), torch.eye(4))")
