"""Follows a stray CPU tensor back to where it is made, and writes the one move that puts it on the device."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from portnb.facts import history, makers, optional, parted, placement, sharing, training
from portnb.fixes import catch_up, copies, module_move
from portnb.fixes.following import FollowingEditor
from portnb.live import moves, objects, peek
from portnb.model import Undo
from portnb.rules import MISSING, Evidence, Site
from portnb.rules.devices import _buffers, _lineage
from portnb.source import flow, scopes, tree
from portnb.targets import xla

_EXACT = re.compile(r"torch\.(zeros|ones|full|empty|eye|arange|tensor|as_tensor)")
_RANDOM = re.compile(r"torch\.(rand|randn|randint|randperm|normal)")
_WRAPPERS = ("torch.nn.Parameter", "torch.nn.parameter.Parameter", "torch.autograd.Variable")
_LARGEST_TABLE = 256 * 2**20  # bytes


class Relocation:
    """`anchor` is an operand that is on the device, if the failure had one."""

    def __init__(self, evidence: Evidence, anchor: ast.expr | None = None):
        self.evidence, self.program = evidence, evidence.program
        self.edit = FollowingEditor(evidence, anchor)
        self.done: list[str] = []  # a phrase for each edit
        self._followed: set[ast.expr] = set()
        self._lives: list[Callable[[], Undo | None]] = []

    @property
    def live(self) -> Callable[[], Undo] | None:
        lives = self._lives
        return (lambda: moves.together([action() for action in lives])) if lives else None

    def move(self, node: ast.expr, value: Any) -> None:
        if self.where_made(node, value):
            return
        base = _lineage.base(node)  # a part that is written to, as in `counts[row].add_(1)`
        is_written = base is not node and not sharing.can_copy(self.evidence, node).is_yes
        if not (is_written and self.where_made(base, self.evidence.value(base))):
            self.where_used(node, value)

    def where_used(self, node: ast.expr, value: Any, device: str = "") -> None:
        made_here = self.program.called(node).startswith("torch.nn.")
        if objects.is_module(value) and not made_here:
            return  # moving it at each call would take it from its optimizer
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return
        if device == "cpu":
            copies.to_host(self.edit, node)
        elif not copies.to_device(self.edit, node, device, value):
            return
        self.done.append(f"move `{tree.brief(node, 40)}` where it is used")

    def make_learnable(self, node: ast.expr, value: Any) -> bool:
        """For a leaf, which may be found when no frame that uses it is running any more."""
        sources = makers.of(self.evidence, node)
        target = moves.target_of(sources[0]) if len(sources) == 1 else None
        if target and isinstance(node, ast.Name) and self._moves_late(node, target, value):
            return True
        if len(sources) != 1 or self._names_device(sources[0]) or not self._make_on_device(sources[0], value):
            return False
        holders = [self.evidence.variable(node)] if self.evidence.value(node) is value else []
        if isinstance(node, ast.Attribute):  # of every instance
            holders = [*catch_up.variables(self.evidence, target or node)] or holders
        for holder in filter(None, holders):
            self._lives.append(partial(holder.move, xla.device()))
        return True

    # Following the tensor back

    def where_made(self, node: ast.expr, value: Any) -> bool:
        if self._with_its_model(node, value) or self._added_layers(value):
            return True
        if not objects.is_module(value) and self._from_the_models_input(node):
            return True
        if isinstance(node, ast.Attribute) and node.attr not in ("T", "mT", "data"):
            return self._attribute(node, value)
        if isinstance(node, ast.Name):
            return self._name(node, value)
        if isinstance(node, ast.Call) and (functions := flow.callees(self.program, node)):
            return self._returned(functions[0])
        if isinstance(node, ast.Call) and _EXACT.fullmatch(self.program.called(node)):
            return self._make_on_device(node, value)
        base = _lineage.base(node)  # a part of something that a module keeps, as in `self.mask[:n, :n]`
        kept = isinstance(base, ast.Attribute) and objects.is_module(self.evidence.value(base.value))
        return kept and base is not node and self._attribute(base, self.evidence.value(base))  # type: ignore[arg-type]

    def _name(self, node: ast.Name, value: Any) -> bool:
        bindings = self.program.bindings(node.id, node)
        # In `x = x + model(x)`, the first iteration's `x` does not come from that line.
        here = tree.span(node)[0]
        if loops := tree.loops_around(node):
            late = [b for b in bindings if tree.contains(loops[-1], b) and scopes.takes_effect(b) > here]
            bindings = [binding for binding in bindings if binding not in late] or bindings
        if len(bindings) == 1 and isinstance(bindings[0], ast.arg):
            return self._parameter(node, bindings[0], value)
        # Of `hidden = start()` and `_, hidden = rnn(x, hidden)`, only the first can have made it.
        made = [
            (b, source) for b in bindings if (source := scopes.assigned(b)) and not self._names_device(source)
        ]
        if len(made) > 1:
            made = [pair for pair in made if self.program.order(pair[0]) < self.program.order(node)]
        if len(made) != 1 or self._has_host_use(node):
            return False
        binding, source = made[0]
        if (
            tree.function_of(binding)
            and tree.scope_of(binding) is not tree.scope_of(node)
            and not objects.learns(value)
        ):
            return False  # that line has made the variable of other closures too
        elsewhere = any(scopes.assigned(other) is None for other in bindings) and not objects.is_module(value)
        if elsewhere and not scopes.is_certain(binding, node):
            return False  # where that branch is not taken, it comes from elsewhere
        if self.program.has_run(binding) and not self._is_lasting(node, value):
            return False
        if self._moves_late(node, binding, value):
            return True
        if self._was_used(source, value) and not self.edit.followed(source):
            return False
        if not (self._can_start_on_device(source, value) and self._make_on_device(source, value)):
            return False
        self._move_live(source, self.evidence.variable(node))
        return True

    def _moves_late(self, node: ast.expr, binding: ast.AST, value: Any) -> bool:
        """A model or a leaf that has worked on the CPU moves in place, below the code that it worked in."""
        root = tree.root_name(node)
        if root is None or scopes.local_bindings(root.id, root):
            return False
        if objects.is_module(value):
            order = self.program.order
            since = [s for s in history.finished(self.evidence) if order(s) > order(binding)]
            was_used = bool(module_move.uses_on_cpu(self.evidence, node, since))
        else:
            is_leaf = objects.is_tensor(value) and value.is_leaf and value.requires_grad
            was_used = is_leaf and history.was_used(self.evidence, binding)
        above = tree.top_statement(self.evidence.stack[0].statement)
        if not was_used or any(
            tree.contains(above, b) for b in (binding, *self.program.bindings(root.id, root))
        ):
            return False
        module_move.move(self.edit, module_move.Move(node, above, in_place=True))
        self.done.append(f"move `{tree.brief(node)}` in place, since it has worked on the CPU")
        self._move_in_place(value)
        return True

    def _can_start_on_device(self, source: ast.expr, value: Any) -> bool:
        """Not if that would part it from a NumPy array or a view, which may change, also in a later cell."""
        if not sharing.has_views(self.evidence, value).is_no:
            return False
        if objects.is_module(value) and self._shares_layers_that_move_later(source, value):
            return False
        if objects.learns(value):
            return True
        suits_every_run = copies.is_variable(source) or not optional.may_be_no_tensor(self.evidence, source)
        return suits_every_run and sharing.can_copy(self.evidence, source).is_yes

    def _was_used(self, source: ast.expr, value: Any) -> bool:
        """Whether finished code has had a plain tensor on the CPU, and may fail with one on the device."""
        target = moves.target_of(source)
        return not objects.learns(value) and target is not None and history.was_used(self.evidence, target)

    def _shares_layers_that_move_later(self, source: ast.expr, model: Any) -> bool:
        """`.to` where it is made would renew those layers, and part them from their optimizer."""
        if len(objects.devices_of(model)) < 2:
            return False
        program, own = placement.of_every_cell(self.evidence).program, set(map(id, model.parameters()))
        for call in program.nodes(ast.Call):
            is_move = placement.is_pasted_move(self.program, call) or tree.method_name(call) == "to"
            if is_move and program.order(call) > program.order(source):
                other = self.evidence.value(
                    call.args[0] if placement.is_pasted_move(self.program, call) else tree.receiver(call)
                )
                if objects.is_module(other) and not own.isdisjoint(map(id, other.parameters())):
                    return True
        return False

    def _is_lasting(self, node: ast.expr, value: Any) -> bool:
        """Whether something from an earlier cell is worth moving for good. Data that is used once is not."""
        if objects.learns(value):
            return True
        tensors = objects.tensors_in(value)
        repeated = tree.loops_around(node) or tree.function_of(node)
        return bool(repeated) and sum(t.numel() * t.element_size() for t in tensors) <= _LARGEST_TABLE

    def _with_its_model(self, node: ast.expr, value: Any) -> bool:
        """A layer or weight of a model that is all on the CPU: the model is moved, where it is loaded or made."""
        here = self.evidence.site_of(node)
        model: Any = here.variables.get(tree.self_name(node)) if here else None
        if not objects.is_module(model) or objects.devices_of(model) != {"cpu"}:
            return False
        is_layer = any(value is layer for layer in model.modules())  # as in `for layer in self.layers`
        if not (is_layer or tree.is_self(tree.root_name(node))):
            return False
        for site in self.evidence.stack:  # outermost first
            for part in ast.walk(site.node.func) if isinstance(site.node, ast.Call) else ():
                holder = self.evidence.value(part)
                if (
                    objects.is_module(holder)
                    and model in holder.modules()
                    and objects.devices_of(holder) == {"cpu"}
                ):
                    assert isinstance(part, ast.expr)
                    return not tree.is_self(tree.root_name(part)) and self.where_made(part, holder)
        return False

    def _added_layers(self, model: Any) -> bool:
        """As `model.fc = nn.Linear(512, 2)` is, after the model has moved."""
        if not objects.is_module(model) or objects.devices_of(model) != {"cpu", "xla"}:
            return False
        added = [
            statement.value
            for statement in self.program.nodes(ast.Assign)
            if isinstance(target := statement.targets[0], (ast.Attribute, ast.Subscript))
            and self.evidence.value(tree.root_name(target)) is model
            and objects.is_module(layer := self.evidence.value(target))
            and objects.devices_of(layer) == {"cpu"}
        ]
        if not (added and all(self._make_on_device(layer, model) for layer in added)):
            return False
        self._move_in_place(model)
        return True

    def _from_the_models_input(self, node: ast.expr) -> bool:
        """What a module's method works out from an input on the CPU is mended by moving that input, in the caller."""
        function, site = tree.function_of(node), self.evidence.site_of(node)
        if function is None or site is None or not function.args.args:
            return False
        is_method = objects.is_module(site.variables.get(function.args.args[0].arg))
        if not (is_method and isinstance(tree.parent(function), ast.ClassDef)) or training.runs_backward(
            self.program, function.body
        ):
            return False
        moved = [self._in_caller(parameter, site) for parameter in _lineage.inputs(self.program, node)]
        return any(moved)

    def _in_caller(self, parameter: ast.arg, site: Site) -> bool:
        function, index = tree.function_of(site.node), self.evidence.stack.index(site)
        call = self.evidence.stack[index - 1].node if index else None
        if function is None or not isinstance(call, ast.Call):
            return False
        positional = function.args.args[isinstance(tree.parent(function), ast.ClassDef) :]
        given = tree.argument(
            call, positional.index(parameter) if parameter in positional else None, parameter.arg
        )
        passed = self.evidence.value(given)
        known = site.variables.get(parameter.arg) if passed is MISSING else passed
        if given is None or "cpu" not in objects.devices_of(known) or objects.is_optimizer(known):
            return False
        if isinstance(known, (dict, list)) and not hasattr(type(known), "to"):
            is_copied = copies.each_tensor(self.edit, given, known, "")
            if not (is_copied and sharing.can_copy(self.evidence, given).is_yes):
                return False  # the method takes each tensor to the device itself
        if given not in self._followed:
            self._followed.add(given)
            self.move(given, known)
            if objects.is_module(known):
                self._move_in_place(known)
            else:
                # This has the call made again, since its frame holds the tensor that it was given.
                self.edit.wrap(given, "", "")
        return True

    def _parameter(self, node: ast.Name, parameter: ast.arg, value: Any) -> bool:
        """A model is moved by the caller. A function with a loop moves a tensor once, as it starts."""
        function, site = tree.function_of(node), self.evidence.site_of(node)
        if function is None or site is None or tree.parent(tree.parent(parameter) or node) is not function:
            return False
        if objects.is_module(value):
            return self._in_caller(parameter, site)
        if not tree.loops_around(node) or self._has_host_use(node):
            return False
        first = function.body[ast.get_docstring(function) is not None]
        use = next(n for n in tree.walk(function) if isinstance(n, ast.Name) and n.id == node.id)
        if not (
            sharing.can_rebind(self.evidence, use).is_yes and copies.each_tensor(self.edit, use, value, "")
        ):
            return False
        copies.rebind(self.edit, [use], first)
        self.done.append(f"move `{node.id}` once, as `{function.name}` starts")
        self._move_live(None, self.evidence.variable(node))
        return True

    def _attribute(self, node: ast.Attribute, value: Any) -> bool:
        owner, sources = self.evidence.value(node.value), makers.of(self.evidence, node)
        first = [
            s for s in sources if (function := tree.function_of(s)) and function.name == "__init__"
        ] or sources
        if not first or self._names_device(first[0]) or peek.attribute(owner, node.attr) is MISSING:
            return False  # a property is computed each time
        source, target = first[0], moves.target_of(first[0])  # the last to be assigned
        if target and self._moves_late(node, target, value):
            return True
        if (len(first) > 1 and not _lineage.is_in_init(source)) or not self._can_start_on_device(
            source, value
        ):
            return False
        follows_module = placement.has_moved(self.evidence, owner)
        stores = (*self.program.stores(node.attr), source)
        if follows_module and not all(map(_lineage.is_in_init, stores)):
            return False  # a state that is assigned again and again is moved where it is used
        is_constant = objects.is_tensor(value) and not value.requires_grad and len(sources) == 1
        if follows_module and is_constant and _buffers.can_register(self.evidence, owner, source):
            _buffers.register(self.edit, source)
            self.done.append(f"make `{node.attr}` a buffer, so that it moves with its module")
            self._lives.append(partial(_buffers.register_live, type(owner), node.attr, owner, self.evidence))
            return True
        holders = catch_up.variables(self.evidence, target or node)  # of every instance
        has_others = any(holder.read() is not value for holder in holders)
        if makers.is_overwritten(self.evidence, source, sources) or (
            has_others and not objects.learns(value)
        ):
            return False
        if self._was_used(source, value) or not self._make_on_device(source, value):
            return False
        is_listed = any(holder.read() is value for holder in holders)
        self._move_live(source, None if is_listed else self.evidence.variable(node), *holders)
        return True

    def _returned(self, function: tree.Function) -> bool:
        """A function such as `init_hidden`, which makes its tensors from nothing."""
        calls = [node for node in tree.walk(function) if isinstance(node, ast.Call)]
        factories = [
            c for c in calls if _EXACT.fullmatch(n := self.program.called(c)) or _RANDOM.fullmatch(n)
        ]
        returned = [n.value for n in tree.walk(function) if isinstance(n, ast.Return) and n.value]
        parts = [p for value in returned for p in getattr(self.program.value(value), "elts", [value])]
        made = [self._unwrapped(self.program.value(part)) for part in parts]
        callers = flow.callers(self.program, function)
        if (
            not made
            or any(m not in factories or self._names_device(m) for m in made)
            or any(map(_lineage.is_in_init, callers))
            or (history.has_run(self.evidence, function) and not self.edit.followed(made[0]))
        ):
            return False
        moved = [self._make_on_device(maker, MISSING) for maker in dict.fromkeys(made)]
        return all(moved)

    # Writing the move

    def _make_on_device(self, source: ast.expr, value: Any) -> bool:
        if isinstance(source, (ast.Tuple, ast.List)) and type(value) in (tuple, list) and source.elts:
            pairs = zip(source.elts, value, strict=False)
            moved = [self._make_on_device(*pair) for pair in pairs if "cpu" in objects.devices_of(pair[1])]
            return any(moved)
        functions = flow.callees(self.program, source) if isinstance(source, ast.Call) else []
        if functions and not objects.is_module(value) and self._returned(functions[0]):
            return True
        maker, device = self._unwrapped(source), self.edit.device(source)
        tensors = [] if objects.is_module(value) else objects.tensors_in(value)
        leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
        if isinstance(source, ast.ListComp) and leaves and len(leaves) == len(tensors) == len(value):
            return self._make_on_device(source.elt, value[0])
        asks_for_gradients = isinstance(maker, ast.Call) and tree.keyword(maker, "requires_grad")
        if isinstance(maker, ast.Call) and _EXACT.fullmatch(self.program.called(maker)):
            self.edit.set_keyword(maker, "device", device)
        elif isinstance(maker, ast.Call) and asks_for_gradients:
            # Drawn on the CPU as before, so that a seed gives the same numbers. `.to` alone would make no leaf.
            self.edit.append(
                maker, f".to({device}).detach().requires_grad_({tree.text(asks_for_gradients.value)})"
            )
        else:
            renews = bool(leaves) and maker is source
            if renews and (len(leaves) < len(tensors) or not sharing.is_temporary(self.evidence, source)):
                return False  # a new leaf would part from what else holds the old one
            suffix = f".detach().to({device}).requires_grad_()" if renews else f".to({device})"
            if not (wrapping := copies.each_tensor(self.edit, maker, value, suffix)):
                return False
            self.edit.wrap(maker, *wrapping)
        named = moves.target_of(source)
        self.done.append(f"put `{tree.brief(named or source, 40)}` on the device where it is made")
        return True

    def _unwrapped(self, node: ast.expr) -> ast.expr:
        """The tensor inside `nn.Parameter(...)`, `Variable(...)` and `.requires_grad_()`."""
        while isinstance(node, ast.Call):
            if self.program.called(node) in _WRAPPERS and node.args:
                node = node.args[0]
            elif tree.method_name(node) == "requires_grad_":
                node = tree.receiver(node)
            else:
                break
        return node

    def _move_in_place(self, value: Any) -> None:
        parted.note(self.evidence, value)
        self._lives.append(partial(moves.in_place, value, "xla"))

    def _move_live(self, source: ast.expr | None, *variables: moves.Variable | None) -> None:
        """What has taken the value since `source` made it follows, as it will when the edited code runs."""
        copy = source is None or not sharing.is_temporary(self.evidence, source)
        for variable in filter(None, variables):
            parted.note(self.evidence, variable.read())
            self._lives.append(partial(variable.move, xla.device(), copy=copy))

    def _names_device(self, source: ast.expr) -> bool:
        """Whether an expression already says where its tensor goes. Then the fault is not there."""
        calls = [node for node in ast.walk(source) if isinstance(node, ast.Call)]
        given = [found for call in calls if (found := placement.device_argument(self.program, call))]
        typed = [node for node in given if self.program.qualified(node).startswith("torch.")]
        return len(given) > len(typed) or any(tree.method_name(call) == "cpu" for call in calls)

    def _has_host_use(self, name: ast.Name) -> bool:
        """Whether the same variable also goes to NumPy, a plot or a data set, which need it on the CPU."""
        own = set(self.program.bindings(name.id, name))
        for use in self.program.nodes(ast.Name):
            if use.id == name.id and use is not name and own & set(self.program.bindings(use.id, use)):
                calls = [a for a in tree.ancestors(use) if isinstance(a, ast.Call)]
                if any(module_move.needs_the_cpu(self.program, call) for call in calls):
                    return True
        return False
