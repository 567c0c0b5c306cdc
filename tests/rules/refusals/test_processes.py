import pytest

START = """
    import torch, torch_xla, torch_xla.runtime as xr
    from torch.utils.data import DataLoader, Dataset, TensorDataset
"""


def test_spmd_moves_above_a_function_that_uses_the_device(ported):
    cell = """
        def ones():
            return torch.ones(2).to("xla")
        a = ones()
        xr.use_spmd(auto=False)
        b = ones() + a
    """
    assert ported(START, cell, check="assert xr.is_spmd() and b.tolist() == [2, 2]").rules == ["late-spmd"]


def test_spmd_after_an_earlier_cell_stops_with_the_kernel_alive(nb, plain):
    nb.run(START + "    print(torch_xla.device())")
    result = nb.port("xr.use_spmd()\ntotal = torch.ones(2).to('xla').sum().item()", fails=True)
    assert "restart" in result.error
    for source in nb.cells():
        plain.run(source)
    plain.run("assert xr.is_spmd() and total == 2")
    nb.run("assert torch.ones(2).to('xla').sum().item() == 2")


def test_spmd_in_time_stays(nb):
    nb.run(START)
    for cell in ("xr.global_runtime_device_count()\nxr.use_spmd()", "torch_xla.device()\nxr.use_spmd()"):
        assert nb.port(cell).status == "clean"


@pytest.mark.parametrize(
    "build",
    [
        "loader = DataLoader(TensorDataset(x.to('xla')), 2, num_workers=1, prefetch_factor=1, timeout=20)",
        """class Rows(Dataset):
        def __len__(self): return 4
        def __getitem__(self, i): return [x[i].to('xla')]
    loader = DataLoader(Rows(), 2, num_workers=1, timeout=20)""",
    ],
    ids=["held", "moved"],
)
def test_workers_that_would_hang(ported, build):
    setup = f"{START}    x = torch.arange(4.0)\n    {build}"
    result = ported(
        setup, "rows = [row.tolist() for row, in loader]", check="assert rows == [[0, 1], [2, 3]]"
    )
    assert "loader-workers" in result.rules


ROWS = """
class Rows(torch.utils.data.{base}):
    def __init__(self):
        self.rows, self.scale, self.seen, self.file = torch.arange(4.0).view(4, 1).numpy(), 1, 0, None
    def __len__(self): return 4
    def {method}:
        {body}
def start(number): {start}
rows = Rows()
loader = DataLoader({data}, 2, num_workers=2, worker_init_fn=start, timeout=20)
"""
ITEM = "return torch.tensor(self.rows[i] * self.scale).to('xla')"
USUAL = {"base": "Dataset", "method": "__getitem__(self, i)", "body": ITEM, "data": "rows"}
USUAL |= {"start": "torch.manual_seed(number); numpy.random.seed(number); random.seed(number)"}
READ = "got = [batch.sum().item() for epoch in range(2) for batch in loader]"


@pytest.mark.parametrize("where", ["same cell", "earlier cell"])
@pytest.mark.parametrize(
    "change",
    [
        {"body": f"row = self.rows[i]; row /= 255; {ITEM}"},
        {"body": f"self.rows[i] = self.rows[i] / 255; {ITEM}"},
        {"body": f"row = numpy.asarray(self.rows)[i]; row /= 255; {ITEM}"},
        {"body": f"row = torch.from_numpy(self.rows[i]); row.div_(255); {ITEM}"},
        {"body": f"self.scale += 1; {ITEM}"},
        {"body": f"self.scale += 1; {ITEM}", "data": "torch.utils.data.Subset(rows, range(4))"},
        {"start": "torch.utils.data.get_worker_info().dataset.scale = 10"},
        {"base": "IterableDataset", "method": "__iter__(self)", "body": "yield torch.ones(1).to('xla')"},
    ],
    ids=str,
)
def test_workers_that_matter_are_not_taken_away(nb, change, where):
    nb.run(START + "    import numpy, random")
    build = ROWS.format(**USUAL | change)
    if where == "earlier cell":
        nb.run(build)
        assert nb.port("other = torch.ones(1).to('xla')").error is None
    result = nb.port(READ if where == "earlier cell" else build + READ, fails=True)
    assert "portnb stopped the cell" in result.error and result.status == "offered"
    nb.run("assert rows.scale == 1 and rows.rows.sum() == 6")


@pytest.mark.parametrize(
    "body",
    [
        ITEM,
        "row = self.rows[i].copy(); row /= 1; return torch.tensor(row).to('xla')",
        "row = torch.tensor(self.rows[i]); row = row * 1; row /= 1; return row.to('xla')",
        "row = numpy.array(self.rows[i], dtype='float32'); row[0] += 0; return torch.tensor(row).to('xla')",
        "row = self.rows[i].astype('float32'); row /= 1; return torch.from_numpy(row).to('xla')",
        "row = numpy.load('rows.npy')[i]; row /= 1; return torch.from_numpy(row).to('xla')",
        "row = PIL.Image.fromarray(self.rows); row = numpy.array(row)[i]; row /= 1; return torch.tensor(row).to('xla')",
        "item = {}; item['x'] = torch.tensor(self.rows[i]); item['x'] = item['x'] * 1; return item['x'].to('xla')",
        "ids = []\n        for v in self.rows[i]: ids.append(v)\n        ids += []; return torch.tensor(ids).to('xla')",
        "row = torch.zeros(1); row[:] = float(self.rows[i, 0]); return row.to('xla')",
        f"if self.file is None: self.file = len(self.rows)\n        {ITEM}",
    ],
)
def test_workers_that_only_load(nb, body):
    nb.run(
        START + "    import numpy, random, PIL.Image\n    numpy.save('rows', torch.arange(4.0).view(4, 1))"
    )
    assert nb.port(ROWS.format(**USUAL | {"body": body}) + READ).status == "repaired"
    nb.run("assert got == [1, 5, 1, 5]")


def test_a_collate_function_may_change_its_list(nb):
    nb.run(START)
    cell = """
        def collate(batch):
            batch.sort(key=len, reverse=True)
            padded = torch.zeros(len(batch), len(batch[0]))
            for i, row in enumerate(batch):
                padded[i, : len(row)] = torch.tensor(row)
            return padded.to("xla")
        got = [b.tolist() for b in DataLoader([[1], [2, 3]], 2, num_workers=2, collate_fn=collate, timeout=20)]
    """
    assert nb.port(cell).status == "repaired"
    nb.run("assert got == [[[2, 3], [1, 0]]]")


def test_workers_on_the_cpu_stay(nb):
    nb.run(START)
    assert nb.port("[row.to('xla') for row in DataLoader(torch.ones(2), num_workers=1)]").status == "clean"


def test_calls_for_the_cpus_memory(ported):
    cell = """
        t = torch.arange(4).to("xla")
        t.share_memory_()
        parts = torch.LongTensor(t).tensor_split(t[1:2])
    """
    result = ported(START, cell, check="assert [p.tolist() for p in parts] == [[0], [1, 2, 3]]")
    assert result.rules == ["cpu-only-call"] * 3


def test_a_call_with_no_port_is_named(nb):
    nb.run(START)
    assert nb.port("torch.ones(2).apply_(abs).share_memory_()").status == "clean"
    result = nb.port("torch.ones(2).to('xla').apply_(abs)", fails=True)
    assert result.rules == ["cpu-only-call"] and result.status == "failed"


@pytest.mark.parametrize(
    "fatal",
    [
        "torch_xla.device()\nxr.use_spmd()\ntorch.ones(1).to('xla') + 1",
        "x = torch.ones(2, 1).to('xla')\n"
        "torch.nn.utils.rnn.pack_padded_sequence(x, x[0].long(), False, False)",
    ],
    ids=["spmd", "packing"],
)
def test_the_kernel_survives_a_fix_that_is_not_applied(nb, fatal):
    nb.run(START)
    assert "portnb stopped the cell" in nb.port(fatal, "--fix none", fails=True).error
