"""Compare a recipe with torch's own op: values, derivatives, and fallbacks on XLA."""

import contextlib
import dataclasses
import functools

import torch


@dataclasses.dataclass
class Case:
    """`call(op, *tensors)` must give the same for both ops. `inputs` lists the hard inputs that apply."""

    recipe: object
    original: object
    shapes: list
    call: object = None
    inputs: str = "ties nan empty"
    xla: bool = True

    def bound(self, op):
        return functools.partial(self.call, op) if self.call else op

    def tensors(self, seed, kind="random", dtype=torch.float64):
        rng = torch.Generator().manual_seed(seed)
        shapes = [(0, *shape[1:]) if kind == "empty" else shape for shape in self.shapes]
        tensors = [torch.randn(shape, generator=rng, dtype=dtype) for shape in shapes]
        if kind == "ties":
            tensors = [tensor.round() + 0.0 for tensor in tensors]
        if kind == "nan":
            tensors[0].view(-1)[seed % tensors[0].numel()] = torch.nan
        return tensors


def on(like, values):
    return torch.as_tensor(values).to(like.device)


def derivatives(function, tensors, order):
    """The outputs, then the gradients of a scalar made from them, then the gradients of those."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = function(*tensors)
    level = list(outputs) if isinstance(outputs, tuple) else [outputs]
    results = list(level)
    for done in range(order):
        parts = [
            torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in level if x.requires_grad
        ]
        total = sum((x * on(x, torch.arange(x.numel()).cos().view(x.shape)) + x * x / 4).sum() for x in parts)
        level = [torch.zeros_like(x) for x in tensors]
        if parts:
            level = torch.autograd.grad(total, tensors, create_graph=done + 1 < order, materialize_grads=True)
        results += level
    return [x.detach() for x in results]


def assert_same(got, wanted, tolerance=1e-6):
    got = [x.cpu() for x in got]
    torch.testing.assert_close(got, list(wanted), rtol=tolerance, atol=tolerance, equal_nan=True)


@contextlib.contextmanager
def no_fallback():
    import torch_xla
    from torch_xla.debug import metrics

    def counts():
        return {
            name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")
        }

    before = counts()
    yield
    torch_xla.sync()
    assert [name for name, count in counts().items() if count != before.get(name)] == []
