"""Write portnb/facts/xla_differences.json: the ops that give another result on XLA than on the CPU, and raise nothing.

It runs a few small samples of each op in torch's own operator database, forward and backward, on whichever XLA
backend `PJRT_DEVICE` names. Run it after moving to another torch-xla. With op names as arguments it only prints.
"""

import contextlib
import itertools
import json
import multiprocessing
import resource
import sys
import warnings
from pathlib import Path

import torch
import torch_xla
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

TARGET = Path(__file__).parent.parent / "portnb" / "facts" / "xla_differences.json"
SAMPLES = {
    "float32": 40,
    "frozen": 16,
    "int64": 3,
    "bool": 3,
    "complex64": 4,
    "mixed": 3,
    "large": 2,
    "retuned": 6,
    "paired": 8,
    "in place": 6,
    "whole": 6,
    "far": 4,
}  # at most, for each op
LARGEST, PATIENCE = 400, 120  # elements of a tensor; seconds for a sample


class Draws(TorchDispatchMode):
    """Notices a random draw. Each device has its own stream, so such a sample cannot be compared."""

    seen = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in function.tags else None
        result = function(*args, **kwargs or {})
        self.seen |= before is not None and not before.equal(torch.get_rng_state())
        return result


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def with_one_changed(call, position, change):
    counter = itertools.count()
    return tree_map_only(torch.Tensor, lambda t: change(t) if next(counter) == position else t, call)


def mixed(call):
    """The call with one of its float tensors made whole, and with a fraction beside a whole one."""
    floats = [i for i, t in enumerate(tensors(call)) if t.is_floating_point()][:3]
    for position in floats if floats[1:] else ():
        yield with_one_changed(call, position, lambda t: t.detach().long())
    for position in floats[:1]:
        whole = with_one_changed(call, position, lambda t: t.detach().long())
        yield from (with_one_changed(whole, other, lambda t: 1.5) for other in floats[1:])


def retuned(call):
    """The call, and then the same shapes with one option changed. XLA may take the second graph for the first."""
    leaves, form = tree_flatten(call)
    yield call
    for position, old in enumerate(leaves):
        others = (
            {bool: [not old], int: [old + 1, old - 1], float: [old / 2 + 0.125]}
            if type(old) in (bool, int, float)
            else {}
        )
        for new in others.get(type(old), ()):
            yield tree_unflatten([*leaves[:position], new, *leaves[position + 1 :]], form)


def rescaled(tensor, kind):
    """Whole numbers give zeros, ties and bounds. Far ones make `exp` overflow."""
    if not tensor.is_floating_point():
        return tensor
    whole = (tensor / 4 if tensor.abs().gt(2).any() else tensor).round() + 0
    return (tensor * 30 if kind == "far" else whole).detach().requires_grad_(tensor.requires_grad)


def variants(op, kind):
    if kind in ("whole", "far"):
        return tree_map_only(
            torch.Tensor, lambda t: rescaled(t, kind), samples(op, torch.float32, SAMPLES[kind])
        )
    if kind == "paired":
        return samples(op, torch.float32, SAMPLES[kind]) or samples(op, torch.int64, SAMPLES[kind])
    if kind == "in place":
        kinds = ("frozen", "int64", "mixed", "large") if op.inplace_variant else ()
        return [call for other in kinds for call in variants(op, other)[: SAMPLES[kind]]]
    if kind == "retuned":
        return [variant for call in samples(op, torch.float32, SAMPLES[kind]) for variant in retuned(call)]
    if kind == "mixed":
        return [variant for call in samples(op, torch.float32, SAMPLES[kind]) for variant in mixed(call)]
    if kind == "frozen":  # some ops have a kernel of their own for when no gradient is needed
        return tree_map_only(torch.Tensor, torch.Tensor.detach, samples(op, torch.float32, SAMPLES[kind]))
    if kind == "large":  # beyond the integers that float32 holds
        calls = samples(op, torch.int64, SAMPLES[kind]) * isinstance(op, BinaryUfuncInfo)
        return [with_one_changed(call, 0, lambda t: t * (2**27 + 5) + 1) for call in calls]
    return samples(op, getattr(torch, kind), SAMPLES[kind])


def samples(op, dtype, most):
    """Small samples, spread over the op's options and ranks. Empty or scalar inputs only if there are no others."""
    torch.manual_seed(0)
    differentiable = (dtype.is_floating_point or dtype.is_complex) and op.supports_autograd
    calls = []
    with contextlib.suppress(Exception):  # some samples cannot be made in some dtypes
        for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), 200):
            calls.append(((sample.input, *sample.args), sample.kwargs))
    calls = [c for c in calls if all(t.layout == torch.strided and t.numel() <= LARGEST for t in tensors(c))]
    calls = [c for c in calls if all(t.numel() > 1 for t in tensors(c)[:1])] or calls
    calls = list({repr(tree_map_only(torch.Tensor, torch.Tensor.dim, call)): call for call in calls}.values())
    count = min(most, len(calls))
    return [calls[index * (len(calls) - 1) // max(count - 1, 1)] for index in range(count)]


def paired(op):
    """The op, given tensors that are one of two results, as the indices of a maximum are."""

    def call(*args, **kwargs):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t[None].max(0).values if t.numel() else t, (args, kwargs)
        )
        return op(*args, **kwargs)

    return call


def passes(op, call, device):
    """Yields the outputs with the inputs, which may have changed, and then the gradients of a weighted sum."""
    copy = tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().to(device).requires_grad_(t.requires_grad), call
    )
    args, kwargs = copy
    result = op(*args, **{name: device if name == "device" else value for name, value in kwargs.items()})
    numbers = [leaf for leaf in tree_leaves(result) if isinstance(leaf, (int, float))]
    yield [t.detach().cpu() for t in tensors([result, copy])] + list(map(torch.tensor, numbers))
    outputs = [t for t in tensors(result) if t.requires_grad]
    if outputs and (inputs := [t for t in tensors(copy) if t.requires_grad]):
        weights = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t) for t in outputs]
        weights = [w * (1 + 0.5j) if w.is_complex() else w for w in weights]
        gradients = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
        yield [gradient.cpu() for gradient in gradients]


def difference(expected, actual):
    """How two lists of tensors differ, as a kind and a phrase. None if they agree."""
    for ours, theirs in zip(expected, actual, strict=True):
        if ours.dtype != theirs.dtype:
            return "dtype", f"{theirs.dtype} for {ours.dtype}".replace("torch.", "")
        if ours.shape != theirs.shape:
            return "shape", f"{tuple(theirs.shape)} for {tuple(ours.shape)}"
        tolerance = 1e-3 if ours.is_floating_point() or ours.is_complex() else 0
        if (far := ~theirs.isclose(ours, tolerance, tolerance, equal_nan=True)).any():
            return "value", f"{theirs[far][0].item():.5g} for {ours[far][0].item():.5g}"
    return None


def described(call):
    def brief(leaf):
        is_tensor = isinstance(leaf, torch.Tensor)
        return f"{leaf.dtype}{list(leaf.shape)}" if is_tensor else leaf

    args, kwargs = tree_map(brief, call)
    parts = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
    return ", ".join(parts).replace("torch.", "")[:160]


def compare(op, kind, pipe):
    calls, op = variants(op, kind), {"paired": paired(op), "in place": op.inplace_variant}.get(kind, op)
    for call in calls:
        expected = []
        try:
            with Draws() as draws:
                expected += passes(op, call, "cpu")
            results = () if draws.seen else passes(op, call, torch_xla.device())
            for name, ours, theirs in zip(("forward", "backward"), expected, results, strict=False):
                found = difference(ours, theirs)
                pipe.send(("compared", found and (name, *found, described(call))))
                if found:
                    break
        except Exception:
            pipe.send(("raised", None))


def work(jobs, pipe):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    torch_xla.device()  # before any backward pass on the CPU
    for op, kind in jobs:
        compare(op, kind, pipe)
        pipe.send(("done", None))


def events(jobs):
    """Yields (op, kind of sample, event, difference). An op may kill its worker, and a new one then takes the rest."""
    context, jobs = multiprocessing.get_context("fork"), list(jobs)
    while jobs:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(jobs, theirs))
        worker.start()
        theirs.close()
        event = ""
        while jobs and event != "crashed":
            try:
                event, found = ours.recv() if ours.poll(PATIENCE) else ("crashed", None)
            except EOFError:
                event, found = "crashed", None
            yield *jobs[0], event, found
            if event in ("done", "crashed"):
                del jobs[0]
        worker.kill()
        worker.join()


def survey(names):
    ops = [op for op in op_db if "empty" not in op.name and (not names or op.name in names)]
    jobs = itertools.product(ops, SAMPLES)  # the CPU takes more dtypes than the database lists
    compared, crashed, differences = set(), set(), {}
    for op, kind, event, found in events(jobs):
        if event == "compared":
            compared.add(op.name)
        elif event == "crashed":
            crashed.add(f"{op.name} {kind}")
        if found:
            row = dict(
                zip(("op", "dtype", "pass", "differs", "how", "sample"), (op.name, kind, *found), strict=True)
            )
            differences.setdefault((op.name, kind, *found[:2]), row)
            print(*row.values(), sep=" | ", flush=True)
    about = {
        "torch_xla": torch_xla.__version__,
        "backend": torch_xla.runtime.device_type(),
        "ops": len({op.name for op in ops}),
        "compared": len(compared),
        "crashed": sorted(crashed),
    }
    return about, [differences[key] for key in sorted(differences)]


if __name__ == "__main__":
    about, rows = survey(sys.argv[1:])
    print(about)
    if not sys.argv[1:]:
        lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
        TARGET.write_text(f'{{\n "about": {json.dumps(about)},\n "differences": [\n{lines}\n ]\n}}\n')
