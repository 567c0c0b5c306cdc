"""`torch.manual_seed` does not seed the XLA device, so dropout and other draws there are not repeatable.

     torch.manual_seed(seed)
    +torch_xla.manual_seed(seed)

`fork_rng`, `get_rng_state` and `set_rng_state` miss the device too, so a replayed dropout would get another mask.
The first is joined by XLA's `fork_rng`. The other two become pasted functions that keep both states.

These are added only where random numbers are drawn on the device. The device has a generator of its own kind, so
its numbers never equal the CPU's or a GPU's; with the seed they repeat from run to run.

The fix is safe.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import placement
from portnb.fixes.editor import Live
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source
from portnb.source import pasting, tree
from portnb.source.program import Program
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/issues/2092",)
_SEEDS_DEVICE = ("torch_xla.manual_seed", "torch_xla.core.xla_model.set_rng_state")
_XLA_FORK = "torch_xla.core.xla_model.fork_rng"
_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign)
_MUST_COME_FIRST = re.compile(r"torch_xla\..*(use_spmd|spawn|launch)")  # seeding starts the device
_DROPOUT = re.compile(r"torch\.(nn\.(functional\.)?)?(\w*dropout\w*|rrelu|gumbel_softmax)", re.IGNORECASE)
_LIKE_ITS_INPUT = re.compile(
    r"torch\.(rand\w*_like|bernoulli|multinomial|poisson|distributions\.[\w.]*[A-Z]\w+)"
)
_WITH_A_DEVICE = re.compile(r"torch\.(rand|randn|randint|randperm|normal)")
_IN_PLACE = re.compile(
    r"(\w+_)?(normal|uniform)_|(bernoulli|random|exponential|geometric|cauchy|orthogonal|sparse)_|reset_parameters"
)
_HAS_DROPOUT = re.compile(r"torch\.nn\.(Transformer(\w+Layer)?|MultiheadAttention|LSTM|GRU|RNN)")


@on_source()
def unseeded_device(evidence: Evidence) -> Findings:
    if _cpu_only(evidence) and placement.uses_xla(evidence) and (draw := _draw_on_device(evidence)):
        yield from _findings(evidence, draw)


def _draws_in_place(program: Program) -> list[ast.Call]:
    calls = program.nodes(ast.Call) if program.calls(*_FIXES) else []
    return [
        call for call in calls if _IN_PLACE.fullmatch(program.callee(call)) and not pasting.is_pasted(call)
    ]


@on_reach(_draws_in_place, times=3)
def drawn_in_place(evidence: Evidence, call: ast.Call) -> Findings:
    """The same line may fill a tensor on either device, as an initialiser does before and after a move."""
    filled = tree.argument(call, 0, "tensor") if evidence.program.called(call) else tree.receiver(call)
    if filled and not tree.keyword(call, "generator") and placement.on_device(evidence, filled).is_yes:
        yield from _findings(evidence, f"`{tree.brief(call, 40)}`")


def _cpu_only(evidence: Evidence) -> list[ast.Call]:
    """The calls that seed, save or restore the CPU's generator, and not the device's."""
    program = evidence.program
    calls = (call for call in program.calls(*_FIXES) if not pasting.is_pasted(call))
    return [call for call in calls if not placement.only_with_accelerator(program, call)]


def _findings(evidence: Evidence, draw: str) -> Findings:
    program = evidence.program
    starts_late = evidence.options.cores == "all" or any(
        _MUST_COME_FIRST.fullmatch(program.called(call)) for call in program.nodes(ast.Call)
    )
    for call in _cpu_only(evidence):
        edit, write = Editor(evidence), _FIXES[program.called(call)]
        if not starts_late or tree.function_of(call):
            write(edit, call)
        if edit.edits:
            is_earlier = tree.cell_of(call).key != program.cell.key
            has_run = evidence.ran or (evidence.namespace is not None and is_earlier)
            cause = f"`{tree.brief(call)}` is for the CPU, but {draw} draws its numbers on the XLA device."
            live: Live | None = _seed_now if has_run and write is _seed else _note_now(evidence.made_by(call))
            fix = edit.fix("Seed the device too." if write is _seed else "Have the device follow.", live=live)
            yield evidence.finding(call, "The seed misses the device", cause, fix)


def _seed(edit: Editor, seed: ast.Call) -> None:
    given = tree.argument(seed, 0, "seed")
    if given and isinstance(tree.parent(seed), _SIMPLE) and not _is_paired(edit.evidence, seed):
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(given))
        repeatable = isinstance(tree.parent(seed), ast.Expr) and not has_call
        value = tree.text(given) if repeatable else f"{edit.name('torch.initial_seed', seed)}()"
        edit.after(seed, f"{edit.name('torch_xla.manual_seed', seed)}({value})")


def _fork(edit: Editor, fork: ast.Call) -> None:
    item, enabled = tree.parent(fork), tree.argument(fork, 1, "enabled")
    if isinstance(item, ast.withitem) and not item.optional_vars:
        others = (part for around in tree.ancestors(item) for part in getattr(around, "items", ()))
        if all(edit.program.called(other.context_expr) != _XLA_FORK for other in others):
            options = f"enabled={tree.text(enabled)}" if enabled else ""
            edit.wrap(fork, "", f", {edit.name(_XLA_FORK, fork)}({options})")


def _follow(edit: Editor, call: ast.Call) -> None:
    """Not where the user restores the device's state too."""
    name = edit.program.called(call).rpartition(".")[2]
    if all(map(pasting.is_pasted, edit.program.calls(_SEEDS_DEVICE[1]))):
        edit.replace(call.func, edit.recipe(f"random_state.{name}_with_xla", call))


_FIXES = {
    f"{home}.{name}": write
    for home in ("torch", "torch.random")
    for name, write in [
        ("manual_seed", _seed),
        ("fork_rng", _fork),
        ("get_rng_state", _follow),
        ("set_rng_state", _follow),
    ]
}


def _seed_now() -> None:
    xla.device()
    xla.set_random_state(objects.lookup("torch.initial_seed")() % 2**63)


def _note_now(state: object) -> Live | None:
    """For a state that an earlier cell has saved, before the device's first draw."""
    is_state = objects.is_tensor(state)
    return (lambda: vars(state).update(xla_state=xla.random_state())) if is_state else None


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
