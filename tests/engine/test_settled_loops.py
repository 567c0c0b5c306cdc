"""A loop that has settled is measured only now and then, and a fault that comes late is still found."""

SETUP = """
import torch, torch_xla, portnb
from portnb.observers import loops
from portnb.targets import xla_metrics
loops.FIRST_STEPS, readings, read = 10, [], xla_metrics.read
xla_metrics.read = lambda: readings.append(1) or read()
x = torch.ones(4).to("xla")
"""
LOOP = """
for i in range(200):
    y = x * 2
    if i >= {late}:
        y = y ** (1.1 + i / 1000)
    torch_xla.sync()
"""


def test_a_settled_loop_is_read_seldom(nb):
    nb.run(SETUP)
    assert nb.port(LOOP.format(late=999)).status == "clean"
    nb.run("assert len(readings) < 40, len(readings)")


def test_a_recompile_between_two_readings_is_found_at_once(nb):
    nb.run(SETUP)
    assert nb.port(LOOP.format(late=100)).rules == ["baked-number"]
    nb.run("""
        late = [step for step in portnb.last_report().steps if step.compiles][1:]
        assert (late[0].index, late[0].executions) == (101, 1) and len(late) < 8, late
    """)
