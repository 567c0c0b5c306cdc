"""Parameters that should learn got no gradient, did not change, or became NaN.

This is the general check behind the other rules. It looks at the live objects, so it also reports a cause that
no rule knows: each parameter that an optimizer holds must get a gradient, and a sample of the small ones must
have other values when the cell ends, and no NaN. One of them must stay the model's at every step. It adds no compile.

Weights that are stored in 16 bits, as `XLA_USE_BF16=1` makes them, lose each update of under about 0.2% of their
size. That is reported when most of the sampled elements stood still. Keep the weights in float32, and run the
forward pass under `torch.autocast("xla", torch.bfloat16)`.

There is no fix, since the cause is not known, or needs a restart.
"""

from __future__ import annotations

import ast
import os
from typing import Any

from portnb.facts import placement, training
from portnb.live import objects
from portnb.live.learning import Learners, Learning, Movement
from portnb.model import Check
from portnb.rules import Evidence, Findings, on_end

_MOSTLY = 0.5
_SCALER = (
    " On a GPU the `GradScaler` skipped each step whose gradients were not finite, and here nothing does. Mend that "
    "batch, or step only `if loss.isfinite()`."
)


@on_end(needs="torch", phase="explanation")
def did_it_learn(evidence: Evidence) -> Findings:
    for record in evidence.observations.of(Learners):
        if not record.steps or not record.count or training.only_traces_rates(_place(evidence, record)):
            continue
        name = next(
            (p for p, o in objects.optimizers(evidence.variables).items() if o is record.optimizer()), ""
        )
        who = f"`{name}`" if name else "the optimizer"
        idle, moved = record.without_gradient(), record.compare()
        compared, stuck = moved.compared, record.had_rate and moved.still > _MOSTLY
        frozen = record.had_rate and compared > 1 and not moved.changed and len(idle) < record.count
        evidence.observations.checks.append(_check(record, who, len(idle), moved, frozen or stuck))
        steps = f"{record.steps} step{'s' * (record.steps > 1)}"
        if moved.ruined:
            cause = f"After {steps} of {who}, NaN is in {moved.ruined} of the {compared} parameters that were compared."
            cause += _SCALER if placement.of_every_cell(evidence).program.mentions("GradScaler") else ""
            yield evidence.finding(_place(evidence, record), "The weights have become NaN", cause)
        if record.orphaned_at:
            cause = (
                f"From step {record.orphaned_at} of {record.steps}, {who} held parameters that the model no longer "
                "had. A move between the CPU and XLA replaces them. If a lambda or a library makes one, give it a "
                "`copy.deepcopy` of the model."
            )
            yield evidence.finding(_place(evidence, record), "The model stopped learning", cause)
        if stuck:
            cause = (
                f"After {steps} of {who}, {moved.still:.0%} of the sampled weights have not moved. They are stored "
                f"in {moved.narrow}, in which a small update rounds to nothing. {_remedy()}"
            )
            yield evidence.finding(_place(evidence, record), "Most weights stand still", cause)
        if idle:
            names = _names(evidence, idle)
            title = (
                "The optimizer trains nothing" if len(idle) == record.count else "Some parameters never learn"
            )
            cause = (
                f"In {steps}, {len(idle)} of the {record.count} parameters of {who} got no gradient{names}. "
                "They are not on the way from the input to the loss, or the graph is cut after them."
            )
            yield evidence.finding(_place(evidence, record), title, cause)
        elif frozen and not stuck:
            cause = (
                f"After {steps} of {who}, none of the {compared} parameters that were compared has changed. Their "
                "gradients are zero, or too small for their dtype at this learning rate."
            )
            yield evidence.finding(_place(evidence, record), "The weights do not change", cause)


def _remedy() -> str:
    flagged = os.environ.get("XLA_USE_BF16", "0") != "0"
    first = (
        "Restart without `XLA_USE_BF16`, which `bf16=True` sets too" if flagged else "Keep them in float32"
    )
    return f'{first}, and run the forward pass under `torch.autocast("xla", torch.bfloat16)`.'


def _check(record: Learning, who: str, idle: int, moved: Movement, frozen: bool) -> Check:
    detail = f"{record.count - idle} of the {record.count} parameters of {who} got a gradient. "
    if moved.compared:
        detail += f"Of the {moved.compared} whose values were compared, {moved.changed} changed"
        detail += f", {moved.ruined} to NaN." if moved.ruined else "."
    else:
        detail += "Their values were not compared: they are large, gone, or still to be computed."
    return Check(
        "parameters learn",
        "differed" if idle or frozen or moved.ruined or record.orphaned_at else "matched",
        detail,
    )


def _names(evidence: Evidence, parameters: list[Any]) -> str:
    wanted, models = set(parameters), objects.modules(evidence.variables)
    names = {
        p: f"`{path}.{name}`"
        for path, m in reversed(models.items())
        for name, p in m.named_parameters()
        if p in wanted
    }
    shown = [names[parameter] for parameter in parameters if parameter in names][:3]
    return f": {', '.join(shown)}{', and others' * (len(parameters) > len(shown))}" if shown else ""


def _place(evidence: Evidence, record: Learning) -> ast.AST:
    steps = training.optimizer_steps(evidence)
    own = (step for step in steps if evidence.value(getattr(step.func, "value", None)) is record.optimizer())
    return next(own, steps[0] if steps else evidence.program.cell.tree.body[-1])
