import pytest

START = """
    import copy, torch, torch_xla
    from torch import nn
    from torch.nn.utils import rnn
    device = torch_xla.device()
    torch.manual_seed(0)
    x, lengths = torch.randn(3, 2, 2), torch.tensor([2, 3])
    def same(ours, theirs):
        torch.testing.assert_close(ours, theirs, check_device=False, atol=1e-5, rtol=1e-4)
"""
UNSEEN = "eval('nn.GRU')"  # as in a library, whose source portnb does not edit
ENCODER = """
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.gru = nn.Linear(2, 2), nn.GRU(2, 2)
        def forward(self, batch, sizes):
            packed = rnn.pack_padded_sequence(self.first(batch), lengths=sizes, enforce_sorted=False)
            return rnn.pad_packed_sequence(self.gru(packed)[0])[0]
    encoder = Encoder()
    twin = nn.ModuleDict({"first": nn.Linear(2, 2), "gru": nn.modules.rnn.GRU(2, 2)})
    twin.load_state_dict(encoder.state_dict())
    encoder.to(device)
"""


def test_a_packed_gru_in_an_earlier_cell(ported, new_shell):
    cell = "y = encoder(x.to(device), lengths.to(device))\ny.sum().backward()"
    plain = new_shell(portnb=False)
    plain.run(START + ENCODER)
    assert plain.attempt(cell).error == "the kernel died"
    check = """
        wanted = rnn.pad_sequence([twin.gru(twin.first(x[:n, i]))[0] for i, n in enumerate([2, 3])])
        wanted.sum().backward()
        same((y, encoder.first.weight.grad), (wanted, twin.first.weight.grad))
    """
    assert set(ported(START + ENCODER, cell, check=check).rules) - {"unrolled-rnn"} == {
        "packed-sequence",
        "replaced-gru",
    }


def test_pack_sequence(ported):
    cell = "rows = [x[:2, 0].to(device), x[:, 1].to(device)]\npacked = rnn.pack_sequence(rows, False)"
    ported(START, cell, check="same(tuple(packed), tuple(rnn.pack_sequence([x[:2, 0], x[:, 1]], False)))")


def test_packing_on_the_cpu_and_a_working_gru_stay(nb):
    nb.run(START)
    assert (
        nb.port("rnn.pack_padded_sequence(x * 2, lengths, enforce_sorted=False).to(device)").status == "clean"
    )
    assert nb.port("y = nn.GRU(2, 2).to(device)(x.to(device))[0]").status == "clean"
    assert nb.port("is_gru = isinstance(nn.GRU(2, 2).to(device), nn.GRU)").status == "clean"


@pytest.mark.parametrize(
    ("cell", "check"),
    [
        (
            "gru = nn.GRU(2, 2, bidirectional=True).to(device)\nknown = isinstance(gru, nn.GRU), type(gru) in [nn.GRU]",
            "assert all(known)",
        ),
        (
            "gru = nn.GRU(2, 2).to(device)\ngiven = x.to(device).requires_grad_()\n"
            "[slope] = torch.autograd.grad(gru(given)[0].sum(), given, create_graph=True)\n"
            "(slope.square().sum() + gru(given)[0].sum()).backward()",
            "twin = nn.modules.rnn.GRU(2, 2)\ntwin.load_state_dict(gru.state_dict())\nx.requires_grad_()\n"
            "[slope] = torch.autograd.grad(twin(x)[0].sum(), x, create_graph=True)\n"
            "(slope.square().sum() + twin(x)[0].sum()).backward()\nsame(gru.weight_hh_l0.grad, twin.weight_hh_l0.grad)",
        ),
        *(
            (
                f"gru, given = {kind}(2, 2).to(device), x.to(device).requires_grad_()\n"
                "with torch.no_grad():\n    gru(given * 2)\ngru(given * 2)[0].sum().backward()",
                "twin = nn.modules.rnn.GRU(2, 2)\ntwin.load_state_dict(gru.state_dict())\n"
                "twin(x.requires_grad_() * 2)[0].sum().backward()\n"
                "assert given.grad is not None\nsame(given.grad, x.grad)",
            )
            for kind in ("nn.GRU", "getattr(nn, 'gru'.upper())")
        ),
        *(
            (
                f"gru, given = {UNSEEN}(2, 2).to(device), x.to(device).requires_grad_()\n"
                f"with torch.no_grad():\n    gru(given * 2)\n{training}",
                "twin = nn.modules.rnn.GRU(2, 2)\ntwin.load_state_dict(gru.state_dict())\n"
                "twin(x.requires_grad_() * 2)[0].sum().backward()\n"
                "assert given.grad is not None\nsame(given.grad, x.grad)",
            )
            for training in (
                "out = gru(given * 2)[0]\nout.sum().backward()",
                "for _ in range(1):\n    gru(given * 2)[0].sum().backward()\n    torch_xla.sync()",
            )
        ),
    ],
    ids=[
        "a test of its class",
        "a second derivative",
        "after an evaluation",
        "by its name",
        "unseen",
        "in a loop",
    ],
)
def test_a_replaced_gru_that_raises_nothing(ported, new_shell, cell, check):
    (plain := new_shell(portnb=False)).run(START)
    plain.run(cell)
    assert plain.attempt(check).error.startswith("AssertionError")
    assert ported(START, cell, check=check).rules == ["replaced-gru"]


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        ("class Mine(nn.GRU): pass\n    gru = Mine(2, 2)", "gru(x)"),
        (f"gru = {UNSEEN}(2, 2)", "gru(x)"),
        ("gru = nn.GRU(2, 2)", "torch.jit.script(nn.Sequential(gru))(x)"),
    ],
)
def test_a_gru_on_the_cpu(ported, setup, call):
    check = "twin = nn.modules.rnn.GRU(2, 2)\ntwin.load_state_dict(gru.state_dict())\nsame(y, twin(x))"
    assert ported(f"{START}    {setup}", f"y = {call}", check=check).rules == ["replaced-gru"]


@pytest.mark.parametrize(
    "code",
    [
        "y = t[:, -n:]",
        "y = t[None, ..., :-9, 0]",
        "y = (t + 1)[1, 1 - n : 2]",
        "y = t.clone(); y[-n:, 0] = 0",
        "y = t.clone(); y[-n:] += 1",
        "y = torch.stack([t.exp()[-k:].sum() for k in (1, n)])",
    ],
)
def test_slices_are_clamped_as_on_the_cpu(ported, code):
    check = f"found, t = y, x\n{code}\nsame(found, y)\nassert found.device.type == 'xla'"
    assert ported(f"{START}    t, n = x.to(device), 7", code, check=check).rules == ["slice-past-start"]


def test_a_missing_axis_is_not_a_slice(nb):
    nb.run(START)
    assert nb.port("x.to(device)[-2:].sum(-9)", fails=True).rules == ["shape-mismatch"]


@pytest.mark.parametrize(
    "call", ["total.mean(0)", "torch.sum(total, dim=-1)", "(total * 2).amax(0)", "average(total, 0)"]
)
def test_the_axis_of_a_number(ported, call):
    setup = "    from torch import mean as average\n"
    setup += f"    def score(total):\n        return {call}\n    wanted = [score(x.sum()), score(x)]"
    cell = "got = [score(x.to(device).sum()), score(x.to(device))]"
    assert ported(START.rstrip(" ") + setup, cell, check="same(got, wanted)").rules == ["axis-of-a-number"]


def test_an_axis_that_is_kept_gets_no_fix(nb):
    nb.run(START)
    result = nb.attempt("%%port_tpu\nx.to(device).sum().mean(0, keepdim=True)")
    assert "out of range" in result.error and "atleast_1d" not in "".join(nb.cells())


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_long_gru_of_a_plain_cell_that_is_evaluated_first(ported, mode):
    setup = f"""{START}    first, gru = nn.Linear(2, 2), nn.GRU(2, 2)
    twin, stock, x = copy.deepcopy(first), nn.modules.rnn.GRU(2, 2), torch.randn(24, 2, 2)
    stock.load_state_dict(gru.state_dict())
    first.to(device), gru.to(device)
    def run():
        hidden = first(x.to(device))
        return gru(hidden)[0].sum()
    with torch.no_grad():
        run()
    """
    check = "stock(twin(x))[0].sum().backward()\nsame(first.weight.grad, twin.weight.grad)"
    ported(setup, f"with torch.{mode}():\n    before = run()\nrun().backward()", check=check)
