"""A ported cell leaves no hook, no instrumented code and no tensor behind, however it ends."""

SETUP = """
import gc, sys, weakref, torch, torch_xla
from torch import nn
from torch.optim import optimizer as hooks
model = nn.Linear(2, 1).to("xla")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def step():
    optimizer.zero_grad()
    model(torch.ones(2).to("xla")).sum().backward()
    optimizer.step()
    torch_xla.sync()

def settings():
    return (
        step.__code__, len(hooks._global_optimizer_pre_hooks), len(hooks._global_optimizer_post_hooks),
        torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack(),
        torch_xla._XLAC._xla_step_marker, [name for name in globals() if name.startswith("_portnb")],
    )

def interrupt_at(count):
    "Raise KeyboardInterrupt at one function call from now on, be it the user's, torch's or portnb's."
    def profile(frame, event, argument):
        nonlocal count
        if event == "call" and frame.f_code.co_name != "__del__" and is_in_the_run(frame):
            count -= 1
            if count == 0:
                sys.setprofile(None)
                raise KeyboardInterrupt
    sys.setprofile(profile)

def is_in_the_run(frame):
    while frame := frame.f_back:
        if frame.f_code.co_qualname == "Run.execute":
            return True
step()
before = settings()
"""


def test_an_interrupt_at_any_moment_leaves_everything_in_order(nb):
    nb.run(SETUP)
    interrupted, count = 0, 1
    while count < 10**6:
        nb.run(f"interrupt_at({count})")
        error = nb.attempt("%%port_tpu --quiet\nfor _ in range(2):\n    step()").error
        nb.run("sys.setprofile(None)\nassert settings() == before, settings()")
        assert error is None or error.startswith("KeyboardInterrupt"), error
        interrupted += error is not None
        if error is None and count > 20_000:
            break
        count += min(count, max(700, count // 20))
    assert interrupted > 10


def test_an_interrupt_as_the_clean_up_begins(nb):
    nb.run(SETUP)
    nb.run("is_in_the_run = lambda frame: frame.f_code.co_qualname == 'Run._finish'\ninterrupt_at(1)")
    nb.attempt("%%port_tpu --quiet\nfor _ in range(2):\n    step()")
    nb.run("assert sys.getprofile() is None and settings() == before, settings()")


def test_reports_and_errors_pin_no_tensors(nb):
    nb.run(
        SETUP + "\nalive = weakref.WeakSet()\ndef big():\n    alive.add(t := torch.ones(9, 2))\n    return t"
    )
    for turn in range(12):
        nb.port(f"def use():\n    rows = big()\n    return model(rows).sum().item() + {turn}\nuse();")
        nb.port(
            f"def fail():\n    rows = big()\n    return model(rows.to('xla').T) + {turn}\nfail()", fails=True
        )
    nb.run("gc.collect()\nassert len(alive) <= 2, len(alive)")  # IPython keeps the latest errors, for %debug
