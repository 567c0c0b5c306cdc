import pytest

SETUP = """
import collections, copy, torch, torch_xla
from torch import nn
torch.manual_seed(0)
x, start = torch.randn(4, 3), nn.LSTM(3, 2)
def fit(net, opt, where):
    opt.zero_grad()
    net(x.to(where))[0].sum().backward()
    opt.step()
    torch_xla.sync()
def build():
    net = copy.deepcopy(start)
    net.bias_hh_l0.register_hook(lambda grad: grad * -1)
    return net, torch.optim.Adagrad(net.parameters(), lr=0.1)
device = torch_xla.device()
"""
CHECK = """
twin, twin_opt = build()
fit(twin, twin_opt, "cpu")
fit(twin, twin_opt, "cpu")
assert model.weight_ih_l0.is_xla
torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False, atol=1e-4, rtol=1e-3)
"""
# As the first release pasted it.
OLD_RECIPE = '''
def move_model(
    model: torch.nn.Module, device: torch.device | str, *optimizers: torch.optim.Optimizer
) -> torch.nn.Module:
    """`model.to(device)` makes new parameters on XLA. This keeps their ties and their optimizers."""
    slots = [(m, name, p) for m in model.modules() for name, p in m._parameters.items() if p is not None]
    model.to(device)
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module, name, old in slots:
        setattr(module, name, moved.setdefault(old, getattr(module, name)))
    for optimizer in optimizers:
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(p, p) for p in group["params"]]
        optimizer.load_state_dict(state)  # puts its state beside the parameters
    return model
'''


def test_an_rnn_with_a_kept_graph_moves_with_all_that_holds_it(nb, plain):
    nb.run(SETUP + "model, opt = build()\nfit(model, opt, 'cpu')\nkept, held = model(x), [model.bias_ih_l0]")
    assert "move_in_place(model, device)" in nb.port("model.to(device)\nfit(model, opt, device)").source
    check = CHECK + "assert held[0] is model.bias_ih_l0"
    for cell in (*nb.cells(), check):
        plain.run(cell)
    nb.run(check)


@pytest.mark.parametrize(
    ("holder", "rules"),
    [
        ("first = (lambda held: lambda: held)(model.weight)", ["lost-in-move"]),
        ("for first in model.parameters():\n    first.requires_grad = False", []),
    ],
)
def test_a_closure_follows_the_move_and_a_loop_variable_need_not(nb, holder, rules):
    nb.run(SETUP)
    assert nb.port(f"model = nn.Linear(3, 2)\n{holder}\nmodel.to(device)").rules == rules
    nb.run("assert model.weight.is_xla and (not callable(first) or first() is model.weight)")


def test_a_move_that_the_first_release_pasted_stays_as_it_is(nb):
    nb.run(SETUP)
    cell = "model = nn.Linear(3, 2)\nopt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
    assert nb.port(OLD_RECIPE + cell + "model = move_model(model, device, opt)").status == "clean"
    nb.run("assert opt.param_groups[0]['params'][0] is model.weight and model.weight.is_xla")


def test_a_saved_counter_keeps_its_counts(nb):
    nb.run(SETUP + "model, words = nn.Linear(3, 2).to(device), collections.Counter('aab')")
    nb.port("torch.save({'model': model.state_dict(), 'words': words}, 'c.pt')")
    nb.run("saved = torch.load('c.pt', weights_only=False)\nassert saved['model']['bias'].is_cpu")
    nb.run("assert saved['words'].most_common() == [('a', 2), ('b', 1)]")
