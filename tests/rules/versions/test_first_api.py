import pytest

NET = """
    import copy, torch, torch.nn.functional as F
    from torch import nn
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2), nn.LogSoftmax(1))
    twin = copy.deepcopy(net)
    batches = [(torch.randn(n, 3), torch.randint(0, 2, (n,))) for n in (4, 4, 4, 4, 3)]
    x, y = batches[0]
    def same(ours, theirs):
        ours, theirs = list(ours), list(theirs)
        assert len(ours) == len(theirs) and {p.device.type for p in ours} == {"xla"}
        torch.testing.assert_close([p.cpu() for p in ours], theirs, atol=1e-5, rtol=1e-4)
    def train_twin(steps):
        sgd = torch.optim.SGD(twin.parameters(), lr=0.5)
        for a, b in steps:
            sgd.zero_grad()
            (loss := F.nll_loss(twin(a), b)).backward()
            sgd.step()
        return loss.item()
"""


@pytest.mark.no_device
def test_the_differentiator_is_named(nb):
    cell = """
        import torch
        graph = torch.jit.trace(torch.nn.functional.l1_loss, (torch.ones(2), torch.ones(2))).graph
        torch._C._jit_differentiate(graph.copy())
    """
    result = nb.port(cell, fails=True)
    assert result.rules == ["symbolic-differentiation"]
    assert "aten::" in result.said and result.findings[0]["fix"] is None


@pytest.mark.parametrize(
    ("imports", "prefix"),
    [
        ("import torch_xla_py.xla_model as xm, torch_xla_py.utils as xu", "xm."),
        ("from torch_xla_py.xla_model import XlaModel, category_eval_fn", ""),
        ("from torch_xla_py import xla_model as old", "old."),
        ("import torch_xla_py.xla_model", "torch_xla_py.xla_model."),
        ("from torch_xla_py.xla_model import *", ""),
    ],
)
def test_train_and_test(ported, imports, prefix):
    ported(
        NET,
        imports,
        f"""
        cores = [":0"]
        def build():
            return {prefix}XlaModel(net, [x], y, F.nll_loss, len(cores), cores)
        m = build()
        optimizer, lines = torch.optim.SGD(m.parameters()[0], lr=0.5), []
        """,
        f"""
        last = m.train(batches, optimizer, 4, log_interval=3, log_fn=lines.append)
        accuracy = m.test(batches, {prefix}category_eval_fn(F.nll_loss), 4, log_fn=None)
        """,
        check="""
        assert abs(last - train_twin(batches[:4])) < 1e-4 and len(lines) == 2
        same(m.parameters_list(), twin.parameters())
        assert accuracy == 100 * sum((twin(a).argmax(1) == b).sum().item() for a, b in batches[:4]) / 16
        """,
    )


def test_a_hand_written_step_without_a_loss(ported):
    ported(
        NET,
        """
        import torch_xla_py.xla_model as xm
        m = xm.XlaModel(net, [x])
        optimizer = torch.optim.SGD(m.parameters_list(), lr=0.5)
        for a, b in batches[:2]:
            optimizer.zero_grad()
            out = m(a)
            out[0].requires_grad = True
            F.nll_loss(out[0], b).backward()
            m.backward(out)
            optimizer.step()
        """,
        check="""
        train_twin(batches[:2])
        same(m.parameters_list(), twin.parameters())
        assert out[0].device.type == "cpu"
        """,
    )


def test_a_trace_that_takes_the_target(ported):
    ported(
        NET,
        """
        import torch_xla, torch_xla_py.xla_model as xm
        m = xm.XlaModel(net, [x], loss_fn=F.nll_loss, target=y)
        """,
        """
        from torch_xla._XLAC import XLATensor as Upload, XlaModule
        traced = torch.jit.trace(net, (x, y))
        module = XlaModule(traced)
        loss, output = module((Upload(x), Upload(y)))[0]
        module.backward((Upload(torch.ones(())), Upload(torch.zeros(4, 2))))
        value = loss.to_tensor()
        """,
        check="""
        (wanted := F.nll_loss(twin(x), y)).backward()
        torch.testing.assert_close(value, wanted.detach())
        same([p.grad for p in module.parameters()[0]], [p.grad for p in twin.parameters()])
        """,
    )


def test_several_cores_are_an_offer_and_average_their_gradients(nb):
    cell = """
        from torch_xla_py.xla_model import XlaModel
        m = XlaModel(net, [x], loss_fn=F.nll_loss, target=y, num_cores=2, devices=[":0", ":1"])
        m.train(batches, torch.optim.SGD(m.parameters_list(), lr=0.5), 4, log_fn=None)
    """
    nb.run(NET)
    assert nb.port(cell, fails=True).status == "offered"
    nb.port(cell, "--fix all")
    nb.run("train_twin([map(torch.cat, zip(*batches[i:i + 2])) for i in (0, 2)])")
    nb.run("same(m.parameters_list(), twin.parameters())")


def test_the_users_own_names_stay(nb):
    cell = """
        import torch, torch_xla
        class XlaModel:
            def to_tensor(self):
                return torch.ones(1)
        XlaModel().to_tensor()
    """
    assert nb.port(cell).status == "clean"


def test_a_loss_that_broadcast_under_the_old_api_is_named(nb):
    nb.run(NET)
    cell = """
        import torch_xla_py.xla_model as xm
        m = xm.XlaModel(nn.Linear(3, 1), [x], loss_fn=F.mse_loss, target=y.float())
        m.train([(x, y.float())], torch.optim.SGD(m.parameters_list(), lr=0.1), 4, log_fn=None)
    """
    result = nb.port(cell)
    assert "loss-broadcast" in result.rules and "(4, 4)" in result.said
