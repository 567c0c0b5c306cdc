import pytest

GRAPHS = """[
    [(node.op, node.mark) for node in graph.nodes if node.mark]
    for graphs in [magics.last_report().findings[0].graphs]
    for graph in (*graphs.before, *graphs.after)
]"""


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("guess", "sides"),
    [
        ("x.tanh()", [[("mse_loss", "failing")], [("MseLossBackward0", "added")]]),
        ("x.tanh() + seen.add_(1)", [[("mse_loss", "failing")]]),  # running that again would change `seen`
    ],
)
def test_the_op_at_fault_stands_beside_the_graph_that_differentiates(nb, guess, sides):
    nb.run(f"""
        import torch
        seen = torch.zeros(5)
        example = torch.randn(5, requires_grad=True), torch.randn(5)
        loss = lambda x, y: torch.nn.functional.mse_loss({guess}, y)
        traced = torch.jit.trace(loss, example, check_trace=False)
        before = seen.clone()
    """)
    result = nb.port("torch._C._jit_differentiate(traced.graph.copy())", fails=True)
    assert "no fix is known" not in result.output and "for the cause below" in result.output
    assert nb._ask("evaluate", GRAPHS) == sides
    nb.run("assert seen.equal(before)")
