SETUP = """
import torch
from torch import nn
torch.manual_seed(0)
net, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU()).eval(), torch.randn(2, 1, 5, 5)
wanted = net(x).detach()
"""
SAME = "assert y.device.type == 'xla'; torch.testing.assert_close(y.detach().cpu(), wanted)"
IMPORTS = """
import os, torch_mlu
from torch_mlu.core import mlu_model as cambricon
"""


def run_exported(nb, plain, check):
    for cell in nb.cells():
        plain.run(cell)
    plain.run(check)


def test_the_api_is_known_after_an_earlier_cell_lost_its_imports(nb, plain):
    assert "No module named 'torch_mlu'" in plain.attempt(IMPORTS).error
    nb.run(SETUP)
    assert nb.port(IMPORTS).source.strip() == "import os"
    result = nb.port("""
        def fuse(model, example):
            if example is not None:
                cambricon.set_core_number(4)
                torch_mlu.core.mlu_model.set_core_version("MLU270")
            device = cambricon.mlu_device()
            with torch.no_grad():
                return torch.jit.trace(model.to(device), example.to(device), check_trace=False)

        y = fuse(net, x * 0)(x.to(cambricon.mlu_device()))
    """)
    assert set(result.rules) == {"vendor-call", "mlu-fusion"}
    assert "torch_xla.compile(model.to(device))" in result.source
    run_exported(nb, plain, SAME)
    assert not nb.port(result.source).findings


def test_a_fused_model_that_is_used_as_a_module_stays_one(nb):
    nb.run(SETUP)
    result = nb.port("""
        import torch_mlu.core.mlu_model as ct
        on_host = torch.jit.trace(nn.ReLU(), x)
        net.to(ct.mlu_device())
        net = torch.jit.trace(net, x.to(ct.mlu_device()))
        y = net.eval()(x.to(ct.mlu_device()))
    """)
    assert "on_host = torch.jit.trace" in result.source
    nb.run(SAME)


def test_quantization_and_the_offline_model_wait_for_the_user(nb):
    cell = """
        import torch_mlu.core.mlu_model as ct
        from torch_mlu.core.mlu_quantize import quantize_dynamic_mlu as shrink
        small = shrink(net, {"firstconv": False}, dtype="int8").to(ct.mlu_device())
        if small:
            ct.save_as_cambricon("net")
        y = small(x.to(ct.mlu_device()))
        ct.save_as_cambricon("")
    """
    nb.run(SETUP)
    result = nb.port(cell, fails=True)
    assert result.status == "offered"
    waiting = {f["rule"] for f in result.findings if not f["fix"]["applied"]}
    assert waiting == {"mlu-quantization", "mlu-offline-model"}
    result = nb.port(cell, "--fix all")
    assert 'the offline model "net"' in result.source and "torch.export" in result.said
    nb.run(SAME)
    nb.run("assert net[0].weight.device.type == 'cpu'")


def test_quantization_is_offered_where_its_import_is_already_gone(nb):
    nb.run(SETUP)
    nb.port("import torch_mlu.core.mlu_quantize as q")
    assert nb.port("small = q.quantize_dynamic_mlu(net)", fails=True).status == "offered"
    assert not nb.port("print(undefined)", fails=True).findings


def test_torch_npu_training(nb, plain):
    nb.run(SETUP)
    result = nb.port("""
        import torch_npu
        from torch_npu.npu import amp
        from torch_npu.optim import NpuFusedSGD
        torch_npu.npu.set_compile_mode(jit_compile=False)
        torch.npu.config.allow_internal_format = False
        device = "npu:0" if torch_npu.npu.is_available() else "cpu"
        net = net.to(device)
        y = net(torch_npu.npu_format_cast(torch_npu.npu_dtype_cast(x.to(device), torch.float32), 3))
        before = net[0].bias.detach().cpu()
        optimizer, scaler = NpuFusedSGD(net.parameters(), lr=0.1), amp.GradScaler()
        with amp.autocast():
            loss = net(x.to(device)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch_npu.npu.synchronize()
    """)
    assert "npu" not in result.source.lower()
    run_exported(nb, plain, SAME + "; assert not torch.equal(before, net[0].bias.cpu())")


def test_a_step_with_no_counterpart_is_explained_and_kept(nb):
    result = nb.port("import torch, torch_npu\ny = torch_npu.npu_rotary_mul(1, 2, 3)", fails=True)
    assert result.status == "failed" and "No module named 'torch_npu'" in result.error
    assert result.rules == ["vendor-call"] and "npu_rotary_mul" in result.said


def test_an_optional_import_and_the_users_own_names_are_left_alone(nb):
    result = nb.port("""
        try:
            import torch_npu
        except ImportError:
            torch_npu = None
        if torch_npu:
            torch_npu.npu_rotary_mul(1, 2, 3)

        class ct:
            mlu_device = staticmethod(lambda: "mine")

        assert ct.mlu_device() == "mine"
    """)
    assert result.status == "clean"
