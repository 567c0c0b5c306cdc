import pytest

START = """
    import torch, torch_xla, torch.nn.functional as F
    from torch import nn
    def rand(*shape):
        return torch.randn(shape).to("xla")
    a, b, labels = rand(4, 3), rand(4, 2), torch.tensor([0, 1]).to("xla")
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(32, 1)).to("xla")
"""
FAULTS = {
    "net(rand(2, 3, 5, 5))": ["`net[2]`", "expects 32 features", "in_features=18"],
    "net(rand(2, 1, 6, 6))": ["`net[0]`", "expects 3 channels", "(2, 1, 6, 6)"],
    "net(rand(2, 3, 2, 2))": ["`net[0]`", "Kernel size"],
    "nn.LSTM(5, 2).to('xla')(a)": ["LSTM", "expects 5 features"],
    "nn.BatchNorm1d(5).to('xla')(a)": ["expects 5 channels"],
    "a @ b": ["`a` has shape (4, 3)", "size 3 and 4"],
    "F.linear(a, b)": ["size 3 and 2"],
    "torch.bmm(a[None], b[None])": ["(1, 4, 3)", "size 3 and 4"],
    "a * b": ["`b` has shape (4, 2)", "3 meets 2"],
    "a += b": ["3 meets 2"],
    "parts = [a, a, b]; torch.cat(parts)": ["`parts[2]` has shape (4, 2)"],
    "torch.stack([a, b])": ["one shape"],
    "a.view(-1, 5)": ["12 elements", "a multiple of 5"],
    "torch.topk(a, 5)": ["top 5", "only 3"],
    "a.softmax(2)": ["(4, 3)", "-2 to 1"],
    "nn.CrossEntropyLoss()(a, labels)": ["4 predictions for 2 targets"],
    "F.cross_entropy(a[:2], labels[:, None])": ["(2, 1)", "labels of shape (n, ...)"],
    "F.binary_cross_entropy_with_logits(a[:, :1], a[:, 0])": ["(4, 1)", "same shape"],
}


def test_shape_errors_are_explained_and_never_fixed(nb):
    nb.run(START)
    for code, phrases in FAULTS.items():
        result = nb.port(code, "--fix all", fails=True)
        assert result.rules == ["shape-mismatch"] and result.source.strip() == code, result.output
        assert all(phrase in result.said for phrase in phrases), result.said
    assert nb.port("a @ b[:3]").status == "clean"


REGRESSION = """
    import torch, torch.nn.functional as F
    model, x, y = torch.nn.Linear(2, 1), torch.randn(5, 2), torch.randn(5)
    judge = torch.nn.L1Loss()
    def score(measure, guess, truth):
        return measure(guess, truth)
    def error(guess, truth):
        return ((guess - truth) ** 2).mean()
"""


@pytest.mark.no_device
@pytest.mark.parametrize(
    "code",
    [
        "F.smooth_l1_loss(input=y, target=model(x))",
        "loss = judge(model(x), y)",
        "torch.nn.MSELoss()(model(x), y).backward()",
        "score(F.mse_loss, model(x), y)",
        "error(model(x), y)",
        "gap = y - model(x)\nloss = torch.mean(gap.abs())",
    ],
)
def test_a_loss_that_broadcasts(nb, code):
    nb.run(REGRESSION)
    result = nb.port(code, "--fix all")
    assert result.rules == ["loss-broadcast"] and result.status == "warned"
    assert "(5, 5)" in result.said and "(5, 1)" in result.said


@pytest.mark.no_device
def test_broadcasts_that_are_meant_stay(nb):
    nb.run(REGRESSION)
    cell = """
        judge(model(x).squeeze(1), y), error(model(x[:1]), y[:1]), error(x, x[0])
        ((y[:, None] - y) ** 2).sum()
        ((model(x) - y) ** 2).mean(1)
        F.cross_entropy(x, torch.zeros(5).long())
    """
    assert nb.port(cell).status == "clean"


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_einsum_with_two_sizes_for_a_letter(nb, device):
    nb.run(
        f"import torch, torch_xla\na, b = torch.ones(2, 5).to('{device}'), torch.ones(7, 3).to('{device}')"
    )
    assert nb.port("c = torch.einsum('ij,jk->ik', a, b[:1])").rules == []
    result = nb.port("c = torch.einsum('ij,jk->ik', a, b)", fails=device == "cpu")
    assert result.rules == ["einsum-sizes"]
    assert "`j` is both 5 and 7" in result.said
