"""The graphs that the engine records for findings that bring none."""

import pytest

MODEL = """
    import torch, torch_xla
    from torch import nn
    torch.manual_seed(0)
    device = torch_xla.device()
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    batches = torch.randn(4, 8, 4)
"""
LOOP = """
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(device)).sum().backward()
        optimizer.step()
"""
NEVER_RECORDED = """
    from portnb.live import op_graph
    assert op_graph._mode_class.cache_info().misses == 0
"""


def sides(nb, finding=0):
    """For before and after: None, or whether it is derived and its nodes as (op, shape, device, mark)."""
    code = f"""
        import portnb
        graphs = portnb.last_report().findings[{finding}].graphs
        [
            (side[0].derived, [(n.op, n.shape, n.device, n.mark) for n in side[0].nodes]) if side else None
            for side in (graphs.before, graphs.after)
        ]
    """
    return eval(nb.run(code).value)


def marked(side):
    return [(op, mark) for op, _, _, mark in side[1] if mark]


def test_a_missing_sync_shows_one_real_step_and_derives_the_other(nb):
    nb.run(MODEL)
    nb.port(LOOP)
    before, after = sides(nb)
    assert (before[0], after[0]) == (True, False)
    assert marked(after) == [("sync", "added")] and "sync" not in [node[0] for node in before[1]]
    assert ("to", "[3, 4]", "cpu", "") not in after[1]  # the checkpoint's copy is not the user's op
    assert after[1].count(("addmm", "[8, 3]", "xla:0", "")) == 1


def test_a_device_choice_shows_the_ops_on_each_device(nb):
    nb.run(MODEL.replace("torch_xla.device()", "'cuda' if torch.cuda.is_available() else 'cpu'"))
    nb.port(LOOP)
    before, after = sides(nb)
    assert before[0] and {node[2] for node in before[1]} <= {"cpu", ""}
    assert ("to", "[8, 4]", "xla:0", "added") in after[1]
    assert ("tensor", "[8, 4]", "xla:0", "") not in after[1]  # the layer takes the transfer's result


def test_a_read_inside_the_step_moves_below_the_sync(nb):
    nb.run(MODEL + "    losses = []")
    result = nb.port("""
        for batch in batches:
            loss = model(batch.to(device)).sum()
            losses.append(loss.item())
            loss.backward()
            optimizer.step()
            torch_xla.sync()
    """)
    before, after = sides(nb, result.rules.index("host-read"))
    assert before[0] and marked(before) == [("XLA runs the graph early", "removed"), ("item", "removed")]
    assert [node[0] for node in after[1][-2:]] == ["sync", "item"]


def test_a_slow_loop_shows_a_real_step_on_each_side(nb):
    nb.run(MODEL + "    weight = torch.ones(4, device=device, requires_grad=True)")
    result = nb.port("""
        for batch in torch.randn(8, 8, 4):
            errors = batch.to(device) * weight
            loss = errors[errors > 0].sum()
            loss.backward()
            torch_xla.sync()
    """)
    before, after = sides(nb, result.rules.index("boolean-mask"))
    assert not before[0] and "removed" in dict(marked(before)).values()
    assert not after[0] and "added" in dict(marked(after)).values()


def test_an_offer_shows_what_ran_and_no_after(nb):
    nb.run(MODEL)
    nb.port(LOOP, "--fix none")
    before, after = sides(nb)
    assert not before[0] and after is None and ("addmm", "[8, 1]", "xla:0", "") in before[1]


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_an_error_shows_the_failing_op_and_the_transfer_that_cured_it(nb, inside_a_step):
    nb.run(MODEL + "    def fetch(i): return batches[i]")
    step = LOOP.replace("for batch in batches", "for i in range(4)")
    step = step.replace("model(batch.to(device))", "model.forward(fetch(i))")  # a call would be fixed first
    result = nb.port(step if inside_a_step else "out = model(fetch(0))\nlater = out.cos()")
    before, after = sides(nb, result.rules.index("wrong-device"))
    assert not before[0] and [mark for _, mark in marked(before)] == ["failing"]
    assert {"cpu", "xla:0"} <= {node[2] for node in before[1]}
    assert marked(after) == [("to", "added")]
    assert not {"cos", "sync"} & {node[0] for node in after[1]}


def test_recording_changes_nothing(new_shell):
    state = """
        import torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
        counts = met.counter_value("UncachedCompile"), met.metric_data("ExecuteTime")[0]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        print(counts, xm.get_rng_state(), torch.rand(1).item(), [t.tolist() for t in tensors])
        print(torch._C._len_torch_dispatch_stack(), __import__("sys").getprofile())
    """
    recorded, unrecorded = new_shell(), new_shell()
    recorded.run(MODEL)
    source = recorded.port(LOOP).source
    unrecorded.run(MODEL)
    assert unrecorded.port(source).status == "clean"
    assert recorded.run(state).output == unrecorded.run(state).output
    assert sides(recorded)[1]
    unrecorded.run(NEVER_RECORDED)  # a cell without findings never starts one


def test_tensors_made_while_recording_are_like_any_other(nb):
    nb.run("""
        import torch, torch_xla
        from portnb.live.op_graph import OpRecorder
        device = torch_xla.device()

        def work():
            made = [torch.ones(2, 2).to(device), torch.zeros(2, 2, device=device), torch.eye(2, device=device)]
            made += [torch.tensor([[1.0, 2], [3, 4]], device=device), old.new_ones(2, 2), old.double().float()]
            made += [torch.empty_like(old).fill_(1), torch.ones(2, 2).type_as(old), old.cpu().to(device)]
            for tensor in made:
                tensor[0].add_(old[0])
            layer = torch.nn.Linear(2, 2).to(device)
            layer.weight.data = made[0].cpu().to(device)
            (layer(made[1])[:, 0] * old[old > 0][:2]).sum().backward()
            made.append(layer.weight.grad)
            made.append(torch.linalg.pinv(torch.tensor([[1 + 2j, 3], [1j, 2]])))
            return [(str(torch._C._dispatch_keys(tensor)), tensor.tolist()) for tensor in made]

        old = torch.ones(2, 2).to(device)
        with OpRecorder() as recorder:
            recorded = work()
        assert recorder.fault is None
        for ours, plain in zip(recorded, work(), strict=True):
            assert ours == plain, (ours, plain)
    """)


def test_nothing_is_recorded_where_code_is_compiled(nb):
    nb.run(MODEL + "    model = torch.compile(model, backend='eager')")
    assert "missing-sync" in nb.port(LOOP).rules
    nb.run(NEVER_RECORDED)


@pytest.mark.no_device
def test_the_recorder_keeps_the_fast_path_and_no_tensor_and_ignores_a_trace(nb):
    nb.run("""
        import torch, weakref
        from portnb.live.op_graph import OpRecorder
        attention, x = torch.nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.ones(1, 3, 4)
        with torch.no_grad(), OpRecorder() as recorder:
            output = weakref.ref(attention(x, x, x)[0])
            assert output() is None
            traced = torch.jit.trace(torch.sin, x, check_trace=False)
        ops = [node.op for node in recorder.nodes]
        assert "_native_multi_head_attention" in ops and "sin" not in ops, ops
        assert "aten::sin" in str(traced.graph)
    """)


@pytest.mark.no_device
def test_a_full_recorder_leaves_the_dispatcher_by_itself(nb):
    nb.run("""
        import sys, torch
        from portnb.live.op_graph import OpRecorder
        recorder, layer = OpRecorder(most=6), torch.nn.Linear(2, 2)
        recorder.start()
        for _ in range(5):
            layer(torch.ones(2)).sum().backward()
        assert torch._C._len_torch_dispatch_stack() == 0 and sys.getprofile() is None
        assert 6 <= len(recorder.nodes) < 10 and layer.bias.grad.tolist() == [5, 5]
    """)


def test_xla_builds_the_same_graph_for_common_layers_while_recording(nb):
    nb.run("""
        import contextlib, copy, torch, torch_xla
        import torch.nn.functional as F
        from torch import nn
        from portnb.live.op_graph import OpRecorder
        device = torch_xla.device()
        images, tokens = torch.ones(2, 2, 4, 4), torch.ones(2, 3, 4)
        models = [
            (nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2)), images),
            (nn.Sequential(nn.Upsample(scale_factor=2), nn.GroupNorm(1, 2), nn.Dropout2d()), images),
            (nn.Embedding(3, 4, padding_idx=0), torch.ones(2, 3).long()),
            (nn.LSTM(4, 4), tokens),
            (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), tokens),
        ]

        def graph_of(model, batch):
            output = model(batch.to(device))
            output = (output[0] if isinstance(output, tuple) else output).flatten(1)
            output = torch.einsum("ab,cb->ac", output, output)
            loss = F.cross_entropy(output, torch.zeros(2, dtype=torch.long, device=device))
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            keys = [str(torch._C._dispatch_keys(tensor)) for tensor in gradients]
            return torch_xla._XLAC._get_graph_hash([loss, *gradients]), keys

        for model, batch in models:
            graphs = []
            for recorder in (contextlib.nullcontext(), OpRecorder()):
                twin = copy.deepcopy(model).to(device)
                torch_xla.manual_seed(0)
                with recorder:
                    graphs.append(graph_of(twin, batch))
            assert recorder.fault is None and graphs[0] == graphs[1], (model, graphs)
    """)
