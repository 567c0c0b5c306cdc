import pytest

LOOP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), {layer}).to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches[:4]:
    out = model(x.to(device))
    loss = {loss}
    opt.zero_grad()
    loss.backward()
    opt.step()
    torch_xla.sync()
    print(loss.item())
"""


@pytest.mark.parametrize(
    ("layer", "loss"),
    [
        ("nn.GLU(), nn.AdaptiveAvgPool1d(2)", "nn.HuberLoss(delta=0.3)(out, out.detach() * 0)"),
        ("nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))", "out.square().mean()"),
        ("", "(out + 1).median(dim=1).values.mean() + out.unfold(1, 2, 2).nansum()"),
        ("", "F.interpolate(out[None], size=9, mode='linear').mean() + torch.cdist(out, out + 1).mean()"),
    ],
)
def test_functions_methods_and_layers_stay_on_the_device(port, layer, loss):
    ported = port(LOOP.format(layer=layer, loss=loss))
    assert set(ported.result.rules) == {"cpu-fallback"}
    assert (ported.fallbacks, ported.executions) == ([], 4)


def test_a_live_layer_of_an_earlier_cell_follows(xla):
    model, loop = LOOP.format(layer="nn.GLU()", loss="out.sum()").split("for x")
    xla.run(model + "keys = list(model.state_dict())")
    assert xla.port("for x" + loop).rules == ["cpu-fallback"]
    xla.run("""
        assert type(model[1]).__name__ == "GLUByHalves" and list(model.state_dict()) == keys
        assert torch_xla._XLAC._xla_counter_value("aten::glu_backward") == 2
        """)


def test_an_op_without_a_recipe_is_named(xla):
    result = xla.port(LOOP.format(layer="", loss="out.abs().lgamma().sum()"))
    assert result.status == "warned"
    assert "aten::lgamma" in result.said
    assert 7 in [finding["line"] for finding in result.findings]


def test_an_op_that_does_not_fall_back_here_is_left_alone(xla):
    cell = LOOP.format(layer="nn.AdaptiveAvgPool1d(3)", loss="out.sum() * x.median().to(device)")
    assert xla.port(cell).findings == []


@pytest.mark.parametrize(("mode", "pasted"), [("trilinear", "ByNeighbours"), ("bicubic", "ByGather")])
def test_a_plain_upsample_gets_the_short_formula(port, mode, pasted):
    ported = port(f"""
        model, grow = new().to(device), nn.Upsample(scale_factor=2, mode="{mode}", align_corners=True)
        for x, _ in batches[:4]:
            grow(model(x.to(device))[(None,) * {2 + (mode == "trilinear")}]).square().sum().backward()
            torch_xla.sync()
        print(model.weight.grad.sum().item())
        """)
    assert f"Upsample{pasted}(scale" in ported.result.source and ported.fallbacks == []


def test_an_op_that_only_the_cpu_backend_lacks_is_left_alone(xla):
    loss = "F.interpolate(out[None, None], scale_factor=2, mode='bilinear').mean()"
    assert xla.port(LOOP.format(layer="", loss=loss)).findings == []
    xla.run('assert torch_xla._XLAC._xla_counter_value("aten::upsample_bilinear2d_backward")')
