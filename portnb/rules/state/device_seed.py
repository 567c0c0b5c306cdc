"""`torch.manual_seed` does not seed the XLA device, so dropout and other draws there are not repeatable.

     torch.manual_seed(seed)
    +torch_xla.manual_seed(seed)

`fork_rng`, `get_rng_state` and `set_rng_state` miss the device too, so a replayed dropout would get another mask.
Pasted functions keep both states, in one tensor that may be copied or saved.

These are added only where a state is restored, or where your code or a library's draws on the device. Its generator is
of another kind, so its numbers never equal the CPU's or a GPU's; with the seed they repeat from run to run.

The fix is safe.
"""

from __future__ import annotations

import ast
import re
from functools import partial

from portnb.facts import gpu, placement
from portnb.fixes import kernels, wrapping
from portnb.fixes.editor import Live
from portnb.live import moves, objects
from portnb.live.kernel_faults import DRAWS
from portnb.rules import Editor, Evidence, Findings, on_kernel, on_source
from portnb.source import flow, pasting, tree
from portnb.source.program import Program
from portnb.targets import xla

SOURCES = ("https://github.com/pytorch/xla/issues/2092",)
_SEEDS_DEVICE = ("torch_xla.manual_seed", "torch_xla.core.xla_model.set_rng_state")
_XLA_FORK = "torch_xla.core.xla_model.fork_rng"
_NOTE = "random_state.with_xla_state"
_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign)
_MUST_COME_FIRST = re.compile(r"torch_xla\..*(use_spmd|spawn|launch)")  # seeding starts the device
_DROPOUT = re.compile(r"torch\.(nn\.(functional\.)?)?(\w*dropout\w*|rrelu|gumbel_softmax)", re.IGNORECASE)
_LIKE_ITS_INPUT = re.compile(
    r"torch\.(rand\w*_like|bernoulli|multinomial|poisson|distributions\.[\w.]*[A-Z]\w+)"
)
_WITH_A_DEVICE = re.compile(r"torch\.(rand|randn|randint|randperm|normal)")
_HAS_DROPOUT = re.compile(r"torch\.nn\.(Transformer(\w+Layer)?|MultiheadAttention|LSTM|GRU|RNN)")


@on_source()
def unseeded_device(evidence: Evidence) -> Findings:
    """A restore cannot wait for a draw to be heard: by then the state has been saved."""
    if (calls := _cpu_only(evidence)) and placement.uses_xla(evidence):
        draw = _draw_on_device(evidence)
        if draw or any(
            evidence.program.called(call).endswith(("set_rng_state", "fork_rng")) for call in calls
        ):
            yield from _findings(evidence, draw)


@on_kernel(DRAWS, mentioning="seed|rng")
def when_it_draws(evidence: Evidence, call: kernels.Call) -> Findings:
    """For what the source does not show, such as a library's draws."""
    yield from _findings(evidence, f"`{tree.brief(call.node, 40)}`")


def _cpu_only(evidence: Evidence) -> list[ast.Call]:
    """The calls that seed, save or restore the CPU's generator, and not the device's."""
    program = evidence.program
    calls = (call for call in program.calls(*_FIXES) if not pasting.is_pasted(call))
    return [call for call in calls if not gpu.is_skipped_here(program, call)]


def _findings(evidence: Evidence, draw: str) -> Findings:
    program = evidence.program
    starts_late = evidence.options.cores == "all" or any(
        _MUST_COME_FIRST.fullmatch(program.called(call)) for call in program.nodes(ast.Call)
    )
    for call in _cpu_only(evidence):
        edit, write = Editor(evidence), _FIXES[program.called(call)]
        live = write(edit, call) if not starts_late or tree.function_of(call) else None
        if edit.edits:
            where = f"{draw} draws its numbers on the XLA device" if draw else "the device has its own stream"
            cause = f"`{tree.brief(call)}` is for the CPU, but {where}."
            fix = edit.fix("Seed the device too." if write is _seed else "Have the device follow.", live=live)
            yield evidence.finding(call, "The seed misses the device", cause, fix)


def _seed(edit: Editor, seed: ast.Call) -> Live | None:
    evidence, given = edit.evidence, tree.argument(seed, 0, "seed")
    if given and isinstance(tree.parent(seed), _SIMPLE) and not _is_paired(evidence, seed):
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(given))
        known = evidence.known_value(given)  # torch also takes -1 or 1e3, and torch-xla does not
        is_refused = isinstance(known, (float, str)) or (isinstance(known, int) and known < 0)
        repeatable = isinstance(tree.parent(seed), ast.Expr) and not (has_call or is_refused)
        value = tree.text(given) if repeatable else f"{edit.name('torch.initial_seed', seed)}()"
        edit.after(seed, f"{edit.name('torch_xla.manual_seed', seed)}({value})")
    is_earlier = tree.cell_of(seed).key != edit.program.cell.key
    return _seed_now if evidence.ran or (evidence.namespace is not None and is_earlier) else None


def _follow(edit: Editor, call: ast.Call) -> Live | None:
    """Not where the user restores the device's state too."""
    name = edit.program.called(call).rpartition(".")[2]
    own = edit.program.calls(_XLA_FORK if name == "fork_rng" else _SEEDS_DEVICE[1])
    if not all(map(pasting.is_pasted, own)) or wrapping.is_wrapped(call, _NOTE):
        return None
    if name != "get_rng_state":
        edit.replace(call.func, edit.recipe(f"random_state.{name}_with_xla", call))
    elif edit.program.mentions("set_rng_state") or not _are_compared(edit.program):
        wrapping.wrap(edit, call, _NOTE)
        if objects.is_tensor(state := edit.evidence.value(moves.target_of(call))):
            return partial(wrapping.apply, edit.evidence, _NOTE, state)
    return None


def _are_compared(program: Program) -> bool:
    """Two states would differ by the device's part after any sync, with no draw between them."""
    tests = [*program.nodes(ast.Compare), *program.methods("equal", "eq", "allclose", "assert_close")]
    given = (
        origin for test in tests for part in tree.operands(test) for origin in flow.origins(program, part)
    )
    return any(program.called(origin).endswith("get_rng_state") for origin in given)


_SEEDS = (
    "torch.manual_seed",
    "torch.random.manual_seed",
    "transformers.set_seed",
    "transformers.trainer_utils.set_seed",
)
_FIXES = dict.fromkeys(_SEEDS, _seed) | {
    f"{home}.{name}": _follow
    for home in ("torch", "torch.random")
    for name in ("fork_rng", "get_rng_state", "set_rng_state")
}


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
    return any(tree.cell_of(seed) is tree.cell_of(call) for seed in evidence.program.calls(*_SEEDS))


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
    return ""


def _is_host_data(evidence: Evidence, call: ast.Call) -> bool:
    """Whether a draw follows a tensor that is known to be on the CPU, as in data preparation."""
    given = [*call.args, *(word.value for word in call.keywords)][0]
    on_xla = placement.on_device(evidence, given).value
    return on_xla is not True and not tree.function_of(call) and not tree.loops_around(call)
