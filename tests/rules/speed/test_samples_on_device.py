import textwrap

import pytest

LOOP = """
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split
model = new().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
X, Y = (torch.cat(part).to(device) for part in zip(*batches))
order = torch.Generator().manual_seed(0)
class Rows(Dataset):
    def __init__(self):
        self.x, self.y, self.labels = X, Y, Y.tolist()
    def __len__(self):
        return 64
    def __getitem__(self, i):
{body}
{setup}
for batch in {loader}:
    x, y = batch.values() if isinstance(batch, dict) else batch
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y.to(device))
    loss.backward()
    opt.step()
    torch_xla.sync()
    print(loss.item())
"""


def loop(data="Rows()", body="return self.x[i], self.y[i]", inline=False, more=""):
    made = f"DataLoader({data}, 8, shuffle=True, generator=order{more})"
    setup, loader = ("", made) if inline else (f"loaders = {{'train': {made}}}", "loaders['train']")
    return LOOP.format(body=textwrap.indent(body, " " * 8), setup=setup, loader=loader)


@pytest.mark.parametrize(
    "cell",
    [
        loop("TensorDataset(X, Y)"),
        loop("TensorDataset(X, Y)", inline=True),
        loop("TensorDataset(X[8:], Y.cpu()[8:])"),
        loop("Subset(random_split(TensorDataset(X, Y), [56, 8], order)[0], torch.arange(48))"),
        loop(),
        loop().replace("for batch in loaders['train']", "rest = iter(loaders['train'])\nfor batch in rest"),
        loop(body="x, y = self.x[i, :].float() / 2, self.y[i]\nreturn [x, y.long()]"),
        loop(body='"""A sample."""\nreturn {"x": self.x[i], "y": self.y[i]}'),
    ],
    ids=["tensors", "inline", "views", "subsets", "a class", "an iterator", "in steps", "a dict"],
)
def test_one_graph_serves_every_batch(port, cell):
    ported = port(cell)
    assert "samples-on-device" in ported.result.rules and "__getitems__" in ported.result.source
    assert ported.compiles <= 3


@pytest.mark.parametrize(
    "cell",
    [
        loop("TensorDataset(X.cpu(), Y.cpu())").replace("model(x)", "model(x.to(device))"),
        loop(body="return self.x[i].flip(0), self.y[i]"),
        loop(body="return self.x[i], self.labels[i]"),
        loop(body="i = i // 2\nreturn self.x[i], self.y[i]"),
        loop(body="self.last = self.x[i]\nreturn self.x[i], self.y[i]"),
        loop(
            more=", collate_fn=lambda rows: torch.utils.data.default_collate([(x.mul_(2), y) for x, y in rows])"
        ),
    ],
    ids=["on the CPU", "along an axis", "a list", "another index", "with an effect", "a collate_fn"],
)
def test_other_data_sets_are_left_alone(xla, cell):
    assert "__getitems__" not in xla.port(cell).source


def test_a_later_subclass_gets_its_samples_one_by_one_and_a_bad_index_still_raises(xla):
    xla.port(loop())
    xla.run("""
        class Flipped(Rows):
            def __getitem__(self, i):
                return self.x[i].flip(0)
        assert next(iter(DataLoader(Flipped(), 4))).cpu().equal(X[:4].flip(1).cpu())
    """)
    assert "IndexError" in xla.attempt("list(DataLoader(Rows(), 2, sampler=[0, 64]))").error


def test_a_later_collate_fn_still_writes_to_the_data(xla):
    xla.port(loop("TensorDataset(X, Y)"))
    xla.run("""
        before = X.cpu()
        list(DataLoader(TensorDataset(X, Y), 8, False, None, None, 0, lambda rows: [x.mul_(2) for x, _ in rows]))
        assert X.cpu().equal(before * 2)
    """)


def test_a_cell_that_is_run_again_keeps_the_fix_and_undo_takes_it_back(xla):
    cell = loop("TensorDataset(X, Y)")
    xla.port(cell)
    xla.run("%port_tpu undo")
    xla.run("assert not hasattr(TensorDataset, '__getitems__')")
    assert all(xla.port(cell).source.count("TensorDataset.__getitems__ = ") == 1 for _ in range(2))
