import pytest

DEVICE = "import torch_xla\ndevice = torch_xla.device()"


def test_events_and_streams_wait_for_the_work(repairs):
    cell = """
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        side = torch.cuda.Stream()
        start.record()
        with torch.cuda.device(0), torch.cuda.stream(side):
            out = layer.to(device)(x.to(device))
        torch.cuda.current_stream().wait_stream(side)
        out.record_stream(torch.cuda.current_stream())
        end.record()
        end.synchronize()
        torch.cuda.synchronize(torch.cuda.current_device())
    """
    check = """
        assert not torch_xla._XLAC._check_tensor_need_materialization([out])[0]
        assert start.elapsed_time(end) > 0
        on_xla(out, wanted)
    """
    repairs("cuda-timing", DEVICE, cell, check=check)


def test_events_that_an_earlier_cell_made(repairs):
    made = "start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)"
    cell = "start.record()\nout = x.to(device)\nend.record()\nwaited = [torch.cuda.synchronize()]"
    repairs("cuda-timing", DEVICE, made, cell, check="assert start.elapsed_time(end) > 0")


def test_attention_gets_one_dtype_under_autocast(repairs):
    cell = """
        heads, inner = x.to(device)[None], nn.Linear(3, 3).to(device)
        with torch.autocast("xla"):
            out = nn.functional.scaled_dot_product_attention(heads, heads, inner(heads))
    """
    repairs("cuda-autocast", DEVICE, cell, check="assert out.cpu().dtype == torch.bfloat16")


def test_questions_are_put_to_xla(repairs):
    cell = """
        torch.cuda.set_device(0)
        torch.cuda.reset_peak_memory_stats()
        name = torch.cuda.get_device_name(torch.cuda.current_device())
        print(f"{torch.cuda.get_device_properties(0).total_memory / 1e9:.1f} GB")
        print("capability", torch.cuda.get_device_capability(0))
        free, total = torch.cuda.mem_get_info()
        size = 8 * torch.cuda.device_count()
        torch.npu.empty_cache()
        out = x.to(torch.cuda.current_device())
    """
    repairs("cuda-info", cell, check="on_xla(out, x); assert size == 8 and isinstance(name, str)")


def test_a_branch_on_the_capability_is_only_offered(nb):
    result = nb.port("import torch\nnew = torch.cuda.get_device_capability()[0] >= 8", fails=True)
    assert [finding["fix"]["safety"] for finding in result.findings] == ["unsafe"]


def test_seeds_and_random_state_reach_xla(repairs):
    cell = """
        def draw(seed):
            torch.cuda.manual_seed(seed)
            torch.cuda.manual_seed_all(seed)
            return torch.rand(4, device=device).cpu()

        state = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(state)
    """
    check = "assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))"
    assert repairs("cuda-seed", DEVICE, cell, check=check).source.count("torch_xla.manual_seed") == 1


@pytest.mark.parametrize("place", ["'cuda'", "device=like.device"])
def test_generators(repairs, place):
    cell = f"""
        def draw(like):
            return torch.randn(3, generator=torch.Generator({place}).manual_seed(1), device=like.device)

        out = draw(x.to(device))
    """
    check = "on_xla(out, torch.randn(3, generator=torch.Generator().manual_seed(1)))"
    repairs("device-generator", DEVICE, cell, check=check)


def test_pinned_memory(repairs):
    cell = "out = (x + torch.zeros(3, pin_memory=True)).pin_memory().to(device, non_blocking=True)"
    repairs("pinned-memory", DEVICE, cell, check="on_xla(out, x)")


def test_what_works_without_a_gpu_stays(leaves_alone):
    leaves_alone("""
        loader = torch.utils.data.DataLoader(x, pin_memory=True, generator=torch.Generator("cpu"))
        rows = torch.zeros(2, pin_memory=torch.cuda.is_available()).to(device)
        print(torch.cuda.device_count(), torch.cuda.memory_allocated())
        torch.cuda.manual_seed(0)
        torch_xla.manual_seed(0)
    """)


def test_a_pinned_copy_stays_a_copy(repairs):
    cell = "staged = x.pin_memory()\nstaged += 1"
    repairs("pinned-memory", DEVICE, cell, check="torch.testing.assert_close(staged, x + 1)")


def test_a_line_that_also_prints_a_result_stays(repairs):
    result = repairs("cuda-info", "print('loss', x.numel(), torch.cuda.utilization())", check="pass")
    assert "loss 12 nan" in result.output
