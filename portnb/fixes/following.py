"""Names the device in code that must go on working with a model that is on the CPU."""

from __future__ import annotations

import ast

from portnb.facts import history, training
from portnb.facts.evidence import Evidence
from portnb.fixes.device_variable import DeviceEditor
from portnb.live import objects
from portnb.source import flow, scopes, tree


class FollowingEditor(DeviceEditor):
    """In a module's method, and in a function that other calls may run on the CPU, the device is that of a
    tensor or a model at hand. `anchor` is an operand that is on the device.
    """

    def __init__(self, evidence: Evidence, anchor: ast.expr | None = None):
        super().__init__(evidence)
        self._anchor = anchor

    def device(self, at: ast.AST) -> str:
        return self.followed(at) or super().device(at)

    def followed(self, at: ast.AST) -> str:
        """`x.device` or `next(model.parameters()).device`, where the notebook's variable will not do."""
        function, evidence = tree.function_of(at), self.evidence
        if function is None or function.name == "__init__":
            return ""
        owner = tree.parent(function)
        in_module = any(tree.parent(f) is owner for f in flow.methods_named(self.program, "forward"))
        site, parameters = evidence.site_of(at), [arg.arg for arg in function.args.args]
        names = self._known(function, at)
        if not in_module and not history.has_run(evidence, function):
            if training.runs_backward(self.program, function.body):
                return ""
            names = [name for name in names if scopes.local_bindings(name, at)]
        at_hand = {name: site.variables.get(name) for name in names} if site else {}
        placed = {name: value for name, value in at_hand.items() if objects.devices_of(value) == {"xla"}}
        # Another call may give a list or a number as an index, so those come last.
        indices = {tree.text(node.slice) for node in tree.walk(function) if isinstance(node, ast.Subscript)}
        for name in sorted([getattr(self._anchor, "id", ""), *parameters], key=indices.__contains__):
            if objects.is_tensor(placed.get(name)):
                return f"{name}.device"
        if in_module and parameters:
            alike = [
                m for m in evidence.layers() if objects.descends_from(type(m), getattr(owner, "name", ""))
            ]
            models = parameters[:1] if alike and all(list(m.parameters()) for m in alike) else []
        else:
            models = [
                path for path, m in objects.modules(at_hand).items() if objects.devices_of(m) == {"xla"}
            ]
        return f"next({models[0]}.parameters()).device" if models else ""

    def _known(self, function: tree.Function, at: ast.AST) -> list[str]:
        """The names that a function uses, and that have their values by a place in it."""
        names = [arg.arg for arg in function.args.args] + sorted(tree.names_read(function))
        order = self.program.order
        return [
            name
            for name in names
            if not scopes.local_bindings(name, at)
            or ((bound := self.program.bindings(name, at)) and all(order(b) < order(at) for b in bound))
        ]
