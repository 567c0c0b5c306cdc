import pytest

SETUP = """
import copy, torch, torch_xla
import torch.nn.functional as F
from torch import nn
device = torch_xla.device()
torch.manual_seed(0)
x, y = torch.randn(8, 3), torch.randn(8, 1)
start = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
def fit(net, opt, steps=2, where=device):
    for _ in range(steps):
        opt.zero_grad()
        F.mse_loss(net(x.to(where)), y.to(where)).backward()
        opt.step()
        torch_xla.sync()
def learned_like_the_cpu(net, steps):
    twin = copy.deepcopy(start)
    fit(twin, torch.optim.Adam(twin.parameters(), lr=0.1), steps, "cpu")
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), check_device=False, atol=1e-4, rtol=1e-3)
"""
BUILD = "model = copy.deepcopy(start)\nopt = torch.optim.Adam(model.parameters(), lr=0.1)\n"


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


@pytest.fixture
def exported(nb, new_shell):
    """Runs every cell so far, as ported, where portnb cannot be imported."""

    def run(check):
        shell = new_shell(portnb=False)
        for cell in nb.cells():
            shell.run(cell)
        shell.run(check)

    return run


def test_a_model_that_moves_just_below_its_optimizer_moves_where_it_is_made(nb, plain):
    cell = BUILD + "model.to(device)\nfit(model, opt)"
    plain.run(SETUP + cell)
    assert "not close" in plain.attempt("learned_like_the_cpu(model, 2)").error
    result = nb.port(cell)
    assert "copy.deepcopy(start).to(device)" in result.source and "move_in_place" not in result.source
    nb.run("learned_like_the_cpu(model, 2)")
    assert nb.port(result.source).status == "clean"


def test_a_schedule_keeps_its_optimizer_when_the_device_is_chosen_in_between(nb):
    schedule = "schedule = torch.optim.lr_scheduler.StepLR(opt, 9)\n"
    result = nb.port(BUILD + schedule + "where = device\nmodel.to(where)\nfit(model, opt)")
    assert result.source.count("Adam") == 1 and "move_in_place" not in result.source
    nb.run("assert schedule.optimizer is opt")
    nb.run("learned_like_the_cpu(model, 2)")


def test_a_checkpoint_saved_with_keywords_holds_cpu_tensors(nb):
    result = nb.port("model = copy.deepcopy(start).to(device)\ntorch.save(obj=model.state_dict(), f='w.pt')")
    assert "f='w.pt', pickle_module=cpu_pickle())" in result.source
    nb.run("assert torch.load('w.pt')['0.weight'].device.type == 'cpu'")


def test_an_unused_optimizer_from_an_earlier_cell_gets_its_model_moved_there(nb):
    nb.run(BUILD)
    assert "move_in_place" not in nb.port("model.to(device)\nfit(model, opt)", "--ignore missing-sync").source
    nb.run("learned_like_the_cpu(model, 2)")


def test_a_model_that_a_function_moves_keeps_its_optimizer(nb, exported):
    nb.run("def train(net, opt):\n    net = net.to(device)\n    fit(net, opt)")
    nb.run(BUILD)
    assert nb.port("train(model, opt)").rules == ["optimizer-before-move"]
    exported("learned_like_the_cpu(model, 2)")


def test_parameters_that_a_loop_has_grouped_follow_the_move(nb, exported):
    nb.run("def train(net, opt):\n    net.to(device)\n    fit(net, opt)")
    nb.run("model = copy.deepcopy(start)")
    nb.run("""
weights, biases = [], []
for name, parameter in model.named_parameters():
    if "bias" in name:
        biases.append(parameter)
    else:
        weights.append(parameter)
opt = torch.optim.Adam([{"params": weights}, {"params": biases}], lr=0.1)
""")
    assert nb.port("train(model, opt)").rules == ["optimizer-before-move"]
    nb.run("learned_like_the_cpu(model, 2)")
    exported("learned_like_the_cpu(model, 2)")


def test_a_list_of_parameters_follows_the_move(nb):
    nb.run(
        "model = copy.deepcopy(start)\nkept = list(model.parameters())\nopt = torch.optim.Adam(kept, lr=0.1)"
    )
    nb.port("model.to(device)\nfit(model, opt)")
    nb.run("assert kept[0] is model[0].weight\nlearned_like_the_cpu(model, 2)")


def test_an_optimizer_that_has_learned_on_the_cpu_keeps_its_state(nb, exported):
    nb.run(BUILD + "fit(model, opt, 2, 'cpu')")
    nb.port("model = model.to(device)\nfit(model, opt)")
    nb.run("learned_like_the_cpu(model, 4)")
    exported("learned_like_the_cpu(model, 4)")


def test_a_move_in_an_earlier_cell_is_repaired(nb, exported):
    nb.run(BUILD + "model.to(device)")
    assert nb.port("fit(model, opt)").rules == ["optimizer-before-move"]
    nb.run("learned_like_the_cpu(model, 2)")
    exported("pass")


def test_a_move_that_no_source_shows_is_followed(nb):
    nb.run(BUILD + "getattr(model, 'to')(device)")
    assert nb.port("fit(model, opt)").rules == ["stale-optimizer"]
    nb.run("learned_like_the_cpu(model, 2)")


def test_a_model_that_was_built_again_gets_an_offer(nb):
    nb.run(
        "model = copy.deepcopy(start).to(device)\nopt = torch.optim.Adam(model.parameters(), lr=0.1)\nfit(model, opt)"
    )
    nb.run("model = copy.deepcopy(start).to(device)")
    result = nb.port("fit(model, opt)")
    assert result.status == "offered" and result.rules == ["stale-optimizer", "not-learning"]
    nb.port("fit(model, opt)", "--fix all")
    nb.run("learned_like_the_cpu(model, 2)")


def test_right_orders_and_a_last_move_to_the_cpu_are_left_alone(nb):
    result = nb.port("""
        model = copy.deepcopy(start)
        model.to(device)
        opt = torch.optim.Adam(model.parameters(), lr=0.1)
        model.to(device)
        fit(model, opt)
        model.cpu()
    """)
    assert result.status == "clean", result.output


def test_hooks_and_attributes_survive_the_move(nb, plain):
    cell = """
        model = copy.deepcopy(start)
        model[0].weight.register_hook(lambda grad: grad * 0)
        model[0].bias.no_decay = True
        model.to(device)
        model(x.to(device)).sum().backward()
    """
    check = "assert model[0].weight.grad.abs().sum() == 0 and model[0].bias.no_decay"
    plain.run(SETUP)
    plain.run(cell)
    assert plain.attempt(check).error
    plain.run(nb.port(cell).source)
    plain.run(check)
    nb.run(check)


def test_a_tie_in_a_model_that_is_moved_as_it_is_made(nb):
    nb.run(
        "def make():\n    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))\n"
        "    net[1].weight = net[0].weight\n    return net"
    )
    result = nb.port("count = len(list(make().to(device).parameters()))\nnet = make().to(device)")
    nb.run("assert count == 3 and net[0].weight is net[1].weight")
    assert nb.port(result.source).status == "clean"


def test_a_tie_that_the_models_own_method_restores_is_left_alone(nb):
    nb.run("""
        class Tied(nn.Sequential):
            def share(self):
                self[1].weight = self[0].weight
        net = Tied(nn.Linear(3, 3), nn.Linear(3, 3))
        net.share()
    """)
    assert nb.port("net.to(device)\nnet.share()\nassert net[0].weight is net[1].weight").findings == []


def test_one_layer_used_twice_is_no_tie(nb):
    assert nb.port("layer = nn.Linear(3, 3)\nnet = nn.Sequential(layer, layer).to(device)").status == "clean"


def test_a_seed_is_left_alone_where_the_device_draws_nothing(nb):
    assert nb.port("torch.manual_seed(1)\nnoise = torch.randn(3).to(device)").status == "clean"


def test_a_checkpoint_with_an_optimizer_is_wrapped_once(nb):
    nb.run("net = nn.Linear(3, 3).to(device)\nadam = torch.optim.Adam(net.parameters())")
    result = nb.port('torch.save({"net": net.state_dict(), "adam": adam.state_dict()}, "all.pt")')
    assert result.source.count("=cpu_pickle()") == 1 and result.status == "repaired"
    nb.run('assert torch.load("all.pt")["net"]["bias"].is_cpu')


def test_what_learns_is_saved_as_such(nb):
    nb.run("net, z = nn.Linear(3, 3).to(device), torch.ones(2, device=device, requires_grad=True)")
    nb.port('torch.save({"net": net.state_dict(), "bias": net.bias}, "a.pt")\ntorch.save((z, z * 2), "b.pt")')
    nb.run('bias, (saved, twice) = torch.load("a.pt")["bias"], torch.load("b.pt")')
    nb.run("assert bias.is_cpu and type(bias) is nn.Parameter and saved.is_cpu and saved.requires_grad")


def test_a_name_from_a_star_import_is_not_overwritten(nb):
    nb.run('open("own.py", "w").write("def cpu_pickle(x): return 5")\nfrom own import *')
    nb.run("w = torch.ones(2).to(device)")
    assert "cpu_pickle_ported(" in nb.port('torch.save((w, [1]), "w.pt")').source
    nb.run('assert cpu_pickle(1) == 5 and torch.load("w.pt")[0].is_cpu')


def test_a_whole_module_is_saved_from_the_cpu(nb):
    nb.port("model = copy.deepcopy(start).to(device)\ntorch.save(model, 'whole.pt')")
    nb.run("assert torch.load('whole.pt', weights_only=False)[0].weight.device.type == 'cpu'")
    nb.run("assert model[0].weight.device.type == 'xla'")


def test_a_saved_state_keeps_its_layers_versions_and_extra_state(nb):
    nb.run("""
        class Layer(nn.Linear):
            _version = 2
            def get_extra_state(self): return (1, 2)
        layer = Layer(2, 2).to(device)
    """)
    nb.port("torch.save(layer.state_dict(), 'w.pt')")
    nb.run("saved = torch.load('w.pt')\nassert saved['weight'].is_cpu and saved['_extra_state'] == (1, 2)")
    nb.run("assert saved._metadata['']['version'] == 2")


def test_a_whole_module_is_saved_with_the_tensors_that_it_computed(nb):
    nb.run("net = nn.utils.weight_norm(nn.Linear(3, 2)).to(device)\nnet.outputs = [net(x.to(device))]")
    nb.port("torch.save(net, 'whole.pt')")
    nb.run("saved = torch.load('whole.pt', weights_only=False)\nassert saved.weight.is_cpu")
    nb.run("torch.testing.assert_close(saved(x), saved.outputs[0])")


@pytest.mark.parametrize("options", ["", ", pickle, 4", ", _use_new_zipfile_serialization=False"])
def test_what_is_saved_keeps_its_ties_types_and_attributes(nb, options):
    nb.run("""
        import collections, pickle
        shared = nn.Linear(2, 2).to(device)
        shared.weight.decays, shared.prior = False, torch.distributions.Normal(shared.bias * 2, 1)
        first, second = nn.Sequential(shared), nn.Sequential(shared)
    """)
    nb.port(f"torch.save([first, second, collections.deque([shared.bias + 1])], 'all.pt'{options})")
    nb.run("[one], [other], recent = torch.load('all.pt', weights_only=False)")
    nb.run(
        "assert one is other and one.weight.decays is False and one.prior.loc.is_cpu and recent.pop().is_cpu"
    )
    nb.run("assert one.weight.equal(shared.weight.cpu()) and shared.weight.is_xla")


def test_a_moved_result_that_retains_its_gradient_keeps_its_graph(nb):
    result = nb.port("""
        net = nn.Linear(3, 3).to(device)
        hidden = net(x.to(device))
        hidden.requires_grad_()
        hidden = hidden.to(device)
        hidden.retain_grad()
        hidden.sum().backward()
        total = hidden.grad.sum()
    """)
    assert "moved-leaf" not in result.rules
    nb.run("assert net.bias.grad.sum() == total == 24")


@pytest.mark.parametrize(
    ("leaf", "status"),
    [
        ("nn.Parameter(torch.ones(2)).float().to(device)", "repaired"),
        ("nn.Parameter(torch.ones(2)).to(device, torch.float32)", "repaired"),
        ("nn.Parameter(torch.ones(2, dtype=torch.float64)).float().to(device)", "offered"),
        ("nn.Parameter(torch.ones(2)).to(device, torch.bfloat16)", "offered"),
    ],
)
def test_a_converted_parameter_learns_only_if_it_does_on_the_cpu(nb, leaf, status):
    assert nb.port(f"gain = {leaf}").status == status
    nb.run(f"assert gain.is_leaf == ({leaf.replace('device', repr('cpu'))}).is_leaf")


def test_a_cpu_model_is_saved_as_it_was(nb):
    assert nb.port("kept = x.to(device)\ntorch.save(start.state_dict(), 'start.pt')").status == "clean"


@pytest.mark.parametrize(
    "call",
    [
        "table(ids.to(device))",
        "table(torch.cat([ids * 9, ids]).to(device)[3:])",
        "criterion(torch.randn(3, 5).to(device), ids.to(device).view(-1))",
        "torch.randn(3, 5).to(device).gather(1, ids[:, None].to(device))",
        "table.weight[ids.to(device)]",
    ],
)
def test_an_index_out_of_range_is_named(nb, call):
    nb.run("table, criterion = nn.Embedding(5, 2).to(device), nn.CrossEntropyLoss()")
    cell = f"for top in (3, 4, TOP):\n    ids = torch.tensor([0, 1, top])\n    got = {call}\n    torch_xla.sync()"
    fine = nb.port(cell.replace("TOP", "4"))
    assert fine.status == "clean" and "3 of 3" in fine.report["checks"][0]["detail"]
    assert "looks up 5, which is out of range" in nb.port(cell.replace("TOP", "5")).said


def test_an_ignored_label_is_in_range(nb):
    cell = "F.cross_entropy(x.to(device), torch.tensor([0, 1, 2, 9, 9, 0, 0, 0]).to(device), ignore_index=9)"
    assert nb.port(cell).status == "clean"


def test_float64_stops_the_cell_before_the_weights_are_destroyed(nb):
    nb.run(BUILD.replace("(start)", "(start).to(device)") + "x = x.double()")
    result = nb.port("fit(model, opt)", fails=True)
    assert result.status == "offered" and "float64" in result.error
    nb.run("torch_xla.sync()\nx = x.float()\nlearned_like_the_cpu(model, 0)")


def test_float64_that_a_model_converts_is_left_alone(nb):
    result = nb.port("""
        class Net(nn.Linear):
            def forward(self, rows):
                return super().forward(rows.float())
        net = Net(3, 1).to(device)
        got = net(x.double().to(device)).sum().item()
    """)
    assert result.status == "clean"


def test_after_a_failed_sync_the_weights_are_back_and_the_loss_is_named(nb):
    nb.run(BUILD.replace("(start)", "(start).to(device)") + "wide = x.double().to(device)")
    cell = "loss = model(wide + 0).sum()\nloss.backward()\nopt.step()\ntorch_xla.sync()"
    result = nb.port(cell, fails=True)
    notes = " ".join(result.report["notes"])
    assert "`model.0.weight`" in notes and "no copy" in notes and "`wide`" in result.said
    nb.run("torch_xla.sync()\nlearned_like_the_cpu(model, 0)")


def test_a_cause_that_no_rule_knows_is_still_reported(nb):
    result = nb.port("""
        model = copy.deepcopy(start).to(device)
        model[1].register_forward_hook(lambda module, inputs, output: output.detach())
        fit(model, torch.optim.SGD(model.parameters(), lr=0.1))
    """)
    assert result.rules == ["not-learning"] and "`model.0.weight`" in result.said


@pytest.mark.parametrize("scaler", ["", "scaler = torch.cuda.amp.GradScaler(4.0, 2.0, 0.5, 100, True)"])
def test_weights_that_become_nan_are_reported(nb, scaler):
    nb.port(f"{scaler}\n{BUILD.replace('(start)', '(start).to(device)')}")
    assert "NaN" not in nb.port("fit(model, opt)").said
    result = nb.port("x[0] = torch.nan\nfit(model, opt)")
    assert "have become NaN" in result.said and ("GradScaler" in result.said) == bool(scaler)
    assert [c["outcome"] for c in result.report["checks"] if "to NaN" in c["detail"]] == ["differed"]


def test_weights_that_never_change_are_reported(nb):
    result = nb.port(
        "model = copy.deepcopy(start).to(device)\nfit(model, torch.optim.SGD(model.parameters(), lr=1e-30))"
    )
    assert "do not change" in result.said
