"""`torch.cuda.manual_seed` does not seed the XLA device.

Dropout and other random numbers that are drawn there then ignore the seed.

    -torch.cuda.manual_seed_all(seed)
    +torch_xla.manual_seed(seed)

Saving and restoring the GPU's random state becomes the same for XLA. Calls that wait for a GPU to be there
stay, and so does one beside which XLA is already seeded.

The fix is safe: runs repeat as they did, with the device's own random numbers.
"""

from __future__ import annotations

import ast

from portnb.facts import gpu, placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.cuda import _gpu
from portnb.source import tree
from portnb.source.program import Program

_SEED = "torch_xla.manual_seed"
_SET_STATE = "torch_xla.core.xla_model.set_rng_state"
_ON_XLA = {
    "manual_seed": _SEED,
    "manual_seed_all": _SEED,
    "initial_seed": "torch.initial_seed",
    "get_rng_state": "torch_xla.core.xla_model.get_rng_state",
    "get_rng_state_all": "torch_xla.core.xla_model.get_rng_state",
    "set_rng_state": _SET_STATE,
    "set_rng_state_all": _SET_STATE,
}
_RAISING = ("initial_seed", "get_rng_state")


@on_source(phase="placement", after="cuda-move")
def gpu_seeds(evidence: Evidence) -> Findings:
    program = evidence.program
    seeded = {_place(call) for call in program.calls(_SEED, _SET_STATE)}
    for call in _gpu.calls(program, *_ON_XLA):
        name = _gpu.member(program, call)
        if not gpu.is_reached(program, call) or not (name in _RAISING or placement.uses_xla(evidence)):
            continue
        if _ON_XLA[name] == _SEED:
            if _place(call) in seeded or _spawns(program):
                continue
            seeded.add(_place(call))
        edit = Editor(evidence)
        value = tree.argument(call, 0, "seed") or next((word.value for word in call.keywords), None)
        given = tree.text(value) if value and _ON_XLA[name] in (_SEED, _SET_STATE) else ""
        edit.replace(call, f"{edit.name(_ON_XLA[name], call)}({given})")
        cause = f"`{tree.brief(call)}` reaches only a GPU's generator, and XLA draws from its own."
        yield evidence.finding(call, "This random state is a GPU's", cause, edit.fix("Use XLA's generator."))


def _place(call: ast.Call) -> tuple[ast.AST | None, str]:
    return tree.parent(tree.statement_of(call)), ast.dump(call.args[0]) if call.args else ""


def _spawns(program: Program) -> bool:
    """Seeding starts the device, after which no processes can be started for it."""
    return bool(program.calls("torch_xla.launch", "torch_xla.distributed.xla_multiprocessing.spawn"))
