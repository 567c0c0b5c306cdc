"""Which loops a rehearsal of three steps cuts, and what it makes of the failures that follow."""

import ast

import pytest
import rehearsals

from portnb.rehearsal import triage
from portnb.rehearsal.plan import CellOutcome
from portnb.rehearsal.rewriting import Rewriter

SETUP = """
import itertools, torch
from torch import nn
model, x = nn.Linear(2, 2), torch.ones(1, 2)
optimizer, count = torch.optim.SGD(model.parameters(), lr=0.01), 0
def step():
    global count
    count += 1
    model(x).sum().backward()
    optimizer.step()
"""
HELPER = "def fit(step):\n    for _ in range(10**9):\n        step()\n"
# The code, and the count that it ends with.
LOOPS = {
    "training": ("for _ in range(10**9): step()", 3),
    "epochs": ("for _ in range(10**9):\n    for _ in itertools.count(): step()", 6),
    "short epochs": ("for _ in range(10**9):\n    for _ in range(2): step()", 6),
    "while": ("while True: step()", 3),
    "a comprehension": ("[step() for _ in range(10**9)]", 3),
    "a helper file": (f"open('helper.py', 'w').write({HELPER!r})\nimport helper\nhelper.fit(step)", 3),
    "a generator": ("def stream():\n    while True: yield 1\nfor _ in stream(): step()", 3),
    "evaluation": ("with torch.no_grad():\n    for _ in range(10**9): model(x); count += 1", 3),
    "bare tensors": (
        "w = torch.ones(2, requires_grad=True)\n"
        "for _ in range(10**9): (w * x).sum().backward(); w.data -= w.grad; count += 1",
        3,
    ),
    "accumulation": (
        "for i in range(10**9):\n    model(x).sum().backward(); count += 1\n    if i % 5 == 4: optimizer.step()",
        15,
    ),
    "a periodic branch runs once": (
        "for i in range(10**9):\n    step()\n    if i and i % 500 == 0: count += 10\n"
        "    if (i + 1) % 99 == 0 and False: count = 0",
        13,
    ),
    "a periodic branch of an epoch": (
        "for epoch in range(1, 99):\n    for _ in range(99): step()\n    if not epoch % 50: count += 10",
        16,
    ),
    "a size is no period": ("for _ in range(99):\n    step()\n    if len(x) % 2 == 0: count = 0", 3),
    "a split of the data": ("for i in range(1, 50):\n    if i % 100 == 0: count += 1", 0),
    "building data": ("for _ in range(500): torch.randn(2); count += 1", 500),
    "building a model": ("layers = [nn.Linear(2, 2) for _ in range(20)]\ncount = len(layers)", 20),
    "over layers": ("with torch.no_grad():\n    for layer in layers: layer(x); count += 1", 20),
    "inside a model": (
        "class Deep(nn.Module):\n    def forward(self, x):\n        return len([model(x) for _ in range(30)])\n"
        "with torch.no_grad(): count = Deep()(x)",
        30,
    ),
}


def test_long_loops_are_cut_and_the_others_run_whole(tmp_path):
    cells = [f"count = 0\n{code}\nassert count == {count}, count" for code, count in LOOPS.values()]
    run = rehearsals.rehearse([SETUP, *cells], tmp_path)
    assert not run.outcome.fault
    assert not {list(LOOPS)[index - 1]: error for index, error in run.errors.items()}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_an_evaluation_gives_a_result_for_each_sample_and_computes_few(tmp_path, workers):
    cell = f"""
        class Rows(torch.utils.data.Dataset):
            loaded = 0
            def __len__(self): return 403
            def __getitem__(self, index):
                Rows.loaded += 1
                return {{"x": torch.full([2], float(index))}}
        runs, scores = [], []
        model.register_forward_hook(lambda *args: runs.append(1))
        loader = torch.utils.data.DataLoader(Rows(), 4, **{workers})
        model.eval()
        for index, batch in enumerate(loader):
            scores.append(model(batch.pop("x")))
        assert (index, len(torch.cat(scores)), len(runs)) == (100, 403, 5) and Rows.loaded < 20
        assert torch.equal(scores[-1], model(torch.arange(400.0, 403).view(3, 1).repeat(1, 2)))
        twice = [(model(batch["x"]), model(batch["x"] + 1)) for batch in loader]
        assert len(twice) == 101 and not any(first.equal(second) for first, second in twice)
        model.train()
        losses = []
        for batch in loader:
            step()
            losses.append(count)
        assert losses == [1, 2, 3], losses
    """
    assert not rehearsals.rehearse([SETUP, cell], tmp_path).errors


def test_a_cause_is_told_from_its_consequences_and_from_the_cut(tmp_path):
    cells = [
        SETUP,
        "history = []\nfor _ in range(100):\n    step()\n    history.append(count)",
        "last = history[99]",
        "data = int('many')\nsize = 3",
        "twice = size * 2",
        "print(twice)",
        "model.fly()",
        "import absent\nimport os.path as paths\ndef later(): pass",
        "paths.sep",
        "later()",
    ]
    failures = rehearsals.rehearse(cells, tmp_path).failures()
    assert {index: failure.kind for index, failure in failures.items()} == {
        2: "cut",
        3: "cause",
        4: "consequence",
        5: "consequence",
        6: "cause",
        7: "cause",
        8: "consequence",
        9: "consequence",
    }
    assert [failures[index].origin for index in (2, 4, 5)] == [1, 3, 3]


def test_a_file_may_be_missing_because_a_script_was_skipped():
    cells = ["open('table.csv')", "!python train.py --epochs 3", "open('weights.pt')"]
    errors = {0: "FileNotFoundError: 'table.csv'", 2: "FileNotFoundError: 'weights.pt'"}
    outcomes = [CellOutcome(), CellOutcome(skipped={cells[1]: "it is a script"}), CellOutcome()]
    failures = triage.failures(cells, errors, outcomes, None)
    assert [(failure.kind, failure.origin) for failure in failures.values()] == [("cause", 0), ("skipped", 1)]


def test_a_script_that_was_only_named_excuses_no_file():
    cells = ["for x in loader: log('train.py', model(x))", "open('weights.pt')"]
    failures = triage.failures(cells, {1: "FileNotFoundError: 'weights.pt'"}, [CellOutcome({1})], None)
    assert failures[1].kind == "cause"


def test_a_helper_file_compiles_alike_each_time():
    """That is how a rehearsal that ports knows a helper's functions."""
    text = "def fit():\n    for i in range(9):\n        if i % 5 == 0: sample()"
    first, second = (compile(Rewriter().visit(ast.parse(text)), "", "exec") for _ in range(2))
    assert first == second and "is_due" in first.co_consts[0].co_names


def test_a_library_loop_is_cut(tmp_path):
    pytest.importorskip("lightning")
    cell = """
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch, index):
                return self.model(batch).sum()
            def configure_optimizers(self):
                return optimizer
        module = Module()
        module.model = model
        trainer = lightning.Trainer(max_epochs=10**6, logger=False)
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(10**5, 2)))
        assert trainer.global_step == 6
    """
    run = rehearsals.rehearse([SETUP, cell], tmp_path)
    assert not run.errors and len(run.outcome.losses) == 6
