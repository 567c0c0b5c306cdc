"""`torch.manual_seed` does not seed the XLA device, so dropout and other draws there are not repeatable.

     torch.manual_seed(seed)
    +torch_xla.manual_seed(seed)

It is added only where random numbers are drawn on the device. The device has a generator of its own kind, so
its numbers never equal the CPU's or a GPU's; with the seed they repeat from run to run.

The fix is safe.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import placement
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import pasting, tree
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/issues/2092",)
_SEEDS_DEVICE = ("torch_xla.manual_seed", "torch_xla.core.xla_model.set_rng_state")
_MUST_COME_FIRST = re.compile(r"torch_xla\..*(use_spmd|spawn|launch)")  # seeding starts the device
_DROPOUT = re.compile(r"torch\.(nn\.(functional\.)?)?(\w*dropout\w*|rrelu|gumbel_softmax)", re.IGNORECASE)
_LIKE_ITS_INPUT = re.compile(
    r"torch\.(rand\w*_like|bernoulli|multinomial|poisson|distributions\.[\w.]*[A-Z]\w+)"
)
_WITH_A_DEVICE = re.compile(r"torch\.(rand|randn|randint|randperm|normal)")
_HAS_DROPOUT = re.compile(r"torch\.nn\.(Transformer(\w+Layer)?|MultiheadAttention|LSTM|GRU|RNN)")


@on_source()
def unseeded_device(evidence: Evidence) -> Findings:
    program = evidence.program
    seeds = program.calls("torch.manual_seed", "torch.random.manual_seed")
    seeds = [
        seed for seed in seeds if isinstance(tree.parent(seed), ast.Expr) and not _is_paired(evidence, seed)
    ]
    if not seeds or not placement.uses_xla(evidence) or not (draw := _draw_on_device(evidence)):
        return
    starts_late = evidence.options.cores == "all" or any(
        _MUST_COME_FIRST.fullmatch(program.called(call)) for call in program.nodes(ast.Call)
    )
    for seed in seeds:
        given = tree.argument(seed, 0, "seed")
        if (
            given is None
            or placement.only_with_accelerator(program, seed)
            or (starts_late and not tree.function_of(seed))
        ):
            continue
        edit = Editor(evidence)
        repeatable = not any(isinstance(node, ast.Call) for node in ast.walk(given))
        value = tree.text(given) if repeatable else f"{edit.name('torch.initial_seed', seed)}()"
        edit.after(seed, f"{edit.name('torch_xla.manual_seed', seed)}({value})")
        earlier = evidence.namespace is not None and tree.cell_of(seed).key != program.cell.key
        cause = f"`{tree.brief(seed)}` seeds the CPU, but {draw} draws its numbers on the XLA device."
        fix = edit.fix("Seed the device too.", live=_seed_now if earlier else None)
        yield evidence.finding(seed, "The seed misses the device", cause, fix)


def _seed_now() -> None:
    xla.device()
    xla.set_random_state(objects.lookup("torch.initial_seed")() % 2**63)


def _is_paired(evidence: Evidence, seed: ast.Call) -> bool:
    """The device is seeded in the same function, or at top level if this is."""
    function = tree.function_of(seed)
    others = [call for call in evidence.program.calls(*_SEEDS_DEVICE) if tree.function_of(call) is function]
    return any(tree.cell_of(call) is tree.cell_of(seed) for call in others) or any(
        evidence.program.order(call) > evidence.program.order(seed) and not _is_added(evidence, call)
        for call in others
    )


def _is_added(evidence: Evidence, call: ast.Call) -> bool:
    """Whether a seed of the device belongs to another seed of the CPU, in its own cell."""
    return any(
        tree.cell_of(seed) is tree.cell_of(call) for seed in evidence.program.calls("torch.manual_seed")
    )


def _draw_on_device(evidence: Evidence) -> str:
    program = evidence.program
    for call in program.nodes(ast.Call):
        name, device = program.called(call), tree.argument(call, None, "device")
        rate = tree.argument(call, None, "dropout")
        if _WITH_A_DEVICE.fullmatch(name):
            draws = (
                device is not None
                and not tree.keyword(call, "generator")
                and placement.device_kinds(program, device) != {"cpu"}
            )
        elif _HAS_DROPOUT.fullmatch(name):
            draws = tree.constant(rate, 1) != 0 if rate else "Transformer" in name
        elif _LIKE_ITS_INPUT.fullmatch(name):
            draws = bool(call.args or call.keywords) and not _is_host_data(evidence, call)
        else:
            draws = bool(_DROPOUT.fullmatch(name)) and 0 not in map(
                tree.constant, [*call.args, *(w.value for w in call.keywords if w.arg == "p")]
            )
        if draws and not pasting.is_pasted(call):
            return f"`{tree.brief(call, 40)}`"
    for node in {node.id: node for node in program.nodes(ast.Name)}.values():
        model = evidence.value(node)
        layers = model.modules() if objects.is_module(model) and "xla" in objects.devices_of(model) else ()
        if any("Dropout" in type(layer).__name__ and getattr(layer, "p", 0) for layer in layers):
            return f"the dropout in `{node.id}`"
    return ""


def _is_host_data(evidence: Evidence, call: ast.Call) -> bool:
    """Whether a draw follows a tensor that is known to be on the CPU, as in data preparation."""
    given = [*call.args, *(word.value for word in call.keywords)][0]
    on_xla = placement.on_device(evidence, given).value
    return on_xla is not True and not tree.function_of(call) and not tree.loops_around(call)
