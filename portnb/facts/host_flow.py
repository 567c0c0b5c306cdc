"""Follows a tensor forward through the source, to show that it ends only in the host's hands.

Such a tensor may as well be on the CPU, where no shape and no index compiles. Doubt counts as a no.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from portnb.facts import effects, library
from portnb.facts.dataflow import reaching, uses
from portnb.facts.evidence import Evidence
from portnb.facts.reads import ABOUT, READ_METHODS, is_in_place, is_percent_format
from portnb.facts.values import Value
from portnb.source import flow, tree

Inside = tuple[object, ...]  # the keys that lead from a container to the tensor; none for the tensor itself
_ANY = Ellipsis  # a key that is not known
_HOST_CALLS = re.compile(
    r"print|len|float|int|bool|str|repr|format|range|display|isinstance|.*\.to_pil_image|.*\.save_image"
    r"|(numpy|sklearn|scipy|pandas|matplotlib|pylab|seaborn|PIL|cv2|math|wandb|logging|IPython)\..*"
)
_HOST_METHODS = re.compile(  # by the object's class, and then by the method's name
    r"torchvision\..*ToPILImage __call__|transformers\..*Tokenizer\w* ((batch_)?decode|convert_ids_to_tokens)"
)
_TORCH_CALLS = re.compile(r"(torch(\.nn\.functional)?|torchvision\.(utils|transforms\.functional))\.[a-z]\w*")
_TENSOR_METHODS = ("eq", "ne", "gt", "ge", "lt", "le", "gather", "index_select", "masked_select", "view_as")
_SEQUENCES = ("list", "tuple", "sorted", "reversed", "tqdm.tqdm", "tqdm.auto.tqdm", "tqdm.notebook.tqdm")
_ADDERS = ("append", "extend")
_ABOUT_DEVICE = ("device", "is_cuda", "is_xla", "grad", "backward", "cuda", "register_hook")


@dataclass
class HostFlow:
    """What changes if some expression gives a CPU tensor."""

    reached: set[ast.AST] = field(default_factory=set)  # expressions and bindings that would be on the CPU
    partners: list[ast.expr] = field(default_factory=list)  # operands that would have to be there too
    tolerated: list[ast.expr] = field(default_factory=list)  # operands that work from either side
    merged: list[ast.AST] = field(default_factory=list)  # other bindings of the variables that hold it
    stores: list[ast.expr] = field(default_factory=list)  # lists and totals that keep it between iterations
    written: list[ast.expr] = field(default_factory=list)  # what is assigned into, with it as the index
    is_read: bool = False  # the host does read it. Otherwise it may be meant for a cell that is still to come


class _Escapes(Exception):
    """The value may reach the device, a gradient, or code that cannot be read."""


def host_flow(evidence: Evidence, seeds: Sequence[ast.expr]) -> HostFlow | None:
    follower = _Follower(evidence, {tree.function_of(seed) for seed in seeds})
    try:
        for seed in seeds:
            follower.value(seed, ())
    except (_Escapes, RecursionError):
        return None
    return follower.found


def operands(node: ast.AST) -> list[ast.expr]:
    """The arguments and receiver of a call, or the parts of an operation, with displays spread out."""
    parts = tree.operands(node)
    displays = (ast.List, ast.Tuple, ast.Slice, ast.Starred)
    return [leaf for part in parts for leaf in (operands(part) if isinstance(part, displays) else [part])]


class _Follower:
    def __init__(self, evidence: Evidence, edited: set[tree.Function | None]):
        self.evidence, self.program, self.found = evidence, evidence.program, HostFlow()
        self._edited = edited  # a later caller of these must not get a result on another device
        self._seen: set[tuple[ast.AST, Inside]] = set()

    def _is_new(self, node: ast.AST, inside: Inside) -> bool:
        if len(inside) > 4:
            raise _Escapes
        new = (node, inside) not in self._seen
        self._seen.add((node, inside))
        self.found.reached.add(node)
        return new

    def value(self, node: ast.expr, inside: Inside) -> None:
        """Follow an expression to whatever takes its value."""
        around = tree.parent(node)
        assert around is not None
        if not self._is_new(node, inside):
            return
        if _is_only_looked_at(node, around):
            self.found.is_read = True
        elif isinstance(around, ast.Attribute):
            self._attribute(around, inside)
        elif isinstance(around, ast.Subscript):
            self._subscript(around, node, inside)
        elif isinstance(around, ast.keyword) or (isinstance(around, ast.Call) and node in around.args):
            self._argument(node, inside)
        elif isinstance(around, (ast.BinOp, ast.Compare, ast.UnaryOp)):
            mixes = isinstance(getattr(around, "op", None), (ast.Add, ast.Sub, ast.Mult, ast.Div))
            (self.found.tolerated if mixes and not inside else self.found.partners).extend(operands(around))
            self.value(around, inside)
        elif isinstance(around, (ast.IfExp, ast.BoolOp)):
            self.found.partners += [
                part for part in operands(around) if part is not getattr(around, "test", 0)
            ]
            self.value(around, inside)
        elif isinstance(around, (ast.Tuple, ast.List)):
            spread = any(isinstance(part, ast.Starred) for part in around.elts)
            self.value(around, (_ANY if spread else around.elts.index(node), *inside))
        elif isinstance(around, ast.Dict) and node in around.values:
            self.value(around, (_key(around.keys[around.values.index(node)]), *inside))
        elif isinstance(around, (ast.ListComp, ast.GeneratorExp)):
            self.value(around, (_ANY, *inside))
        elif isinstance(around, (ast.For, ast.comprehension)):
            self._bind(around.target, inside[1:])
        elif isinstance(around, ast.Assign):
            for target in around.targets:
                self._bind(target, inside)
        elif isinstance(around, ast.AugAssign) and isinstance(around.op, (ast.Add, ast.Sub)):
            self.found.stores.append(around.target)
            self._bind(around.target, inside)
        elif isinstance(around, ast.Return) and (function := tree.function_of(around)):
            if function in self._edited or not (calls := flow.callers(self.program, function)):
                raise _Escapes
            for call in calls:
                self.value(call, inside)
        else:
            raise _Escapes

    def _attribute(self, node: ast.Attribute, inside: Inside) -> None:
        call = tree.call_of(node)
        if node.attr in _ABOUT_DEVICE or not isinstance(node.ctx, ast.Load):
            raise _Escapes
        if node.attr in (*ABOUT, *READ_METHODS):
            self.found.is_read |= node.attr in READ_METHODS
        elif call is None:
            self.value(node, inside)
        elif inside and node.attr in (*_ADDERS, "clear"):
            self.found.tolerated += call.args
        elif inside and node.attr in ("items", "values"):
            self.value(call, (_ANY, *([1] if node.attr == "items" else []), *inside[1:]))
        elif node.attr == "to" and not self.program.qualified(tree.argument(call, 0, "dtype")):
            if tree.constant(tree.argument(call, 0, "device")) != "cpu":
                raise _Escapes
        elif inside or is_in_place(call):
            raise _Escapes
        else:
            self._operation(call)

    def _subscript(self, node: ast.Subscript, part: ast.expr, inside: Inside) -> None:
        if part is node.slice and not isinstance(node.ctx, ast.Load):
            self.found.written.append(node.value)
        elif part is node.slice:
            self.found.tolerated.append(node.value)
            self.value(node, ())
        elif not inside:
            if not isinstance(node.ctx, ast.Load):
                raise _Escapes
            self._operation(node)
        elif isinstance(node.ctx, ast.Load):
            if isinstance(node.slice, ast.Slice):
                self.value(node, (_ANY, *inside[1:]))
            elif _may_match(inside[0], _key(node.slice)):
                self.value(node, inside[1:])

    def _operation(self, node: ast.expr) -> None:
        if isinstance(node, ast.Call) and any(word.arg in ("device", "out", None) for word in node.keywords):
            raise _Escapes
        self.found.partners += operands(node)
        self.value(node, ())

    def _argument(self, node: ast.expr, inside: Inside) -> None:
        call = tree.enclosing(node, ast.Call)
        if call is None:
            raise _Escapes
        name, method = self.program.called(call), tree.method_name(call)
        element = inside[1:]
        callees = effects.values_of(self.evidence, call.func)
        if functions := flow.callees(self.program, call):
            if any(callee.kind != "function" for callee in callees):  # a model, or another class's method
                raise _Escapes
            for function in functions:
                self._parameter(function, node, inside)
        elif _HOST_CALLS.fullmatch(name) or all(map(_works_on_the_host, callees)):
            self.found.is_read = True
        elif name in _SEQUENCES:
            self.value(call, (_ANY, *element))
        elif name in ("zip", "enumerate") and node in call.args:
            self.value(call, (_ANY, call.args.index(node) if name == "zip" else 1, *element))
        elif name in ("sum", "max", "min", "abs", "any", "all") or _TORCH_CALLS.fullmatch(name):
            self._operation(call)
        elif method in _ADDERS and not name:
            self._store_in(tree.receiver(call), (_ANY, *(inside if method == "append" else element)))
        elif method in _TENSOR_METHODS:
            self._operation(call)
        else:
            raise _Escapes

    def _parameter(self, function: tree.Function, argument: ast.expr, inside: Inside) -> None:
        signature = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
        given = [parameter for parameter in signature if argument in flow.passed(self.program, parameter)]
        if not given or function.name in ("forward", "__init__"):
            raise _Escapes
        self._read_from(given[0], inside)

    def _bind(self, target: ast.expr, inside: Inside) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            for index, part in enumerate(target.elts):
                if not inside or _may_match(inside[0], index):
                    self._bind(part, inside[1:])
        elif isinstance(target, ast.Subscript):
            self.found.written.append(target.value)
            self._store_in(target.value, (_key(target.slice), *inside))
        elif isinstance(target, ast.Attribute):
            self._store_in(target, inside)
        elif isinstance(target, ast.Name):
            if target.id in tree.names_read(getattr(tree.parent(target), "value", target)):
                self.found.stores.append(target)
            self._read_from(target, inside)
        else:
            raise _Escapes

    def _read_from(self, binding: ast.Name | ast.arg, inside: Inside) -> None:
        for use in uses(self.program, binding) if self._is_new(binding, inside) else ():
            self.found.merged += reaching(self.program, use)
            if isinstance(use.ctx, ast.Load):
                self.value(use, inside)
            elif inside or isinstance(tree.parent(binding), ast.AugAssign):
                self._read_from(use, inside)
            else:  # `+=` on what may be a view
                raise _Escapes

    def _store_in(self, holder: ast.expr, inside: Inside) -> None:
        """Follow a container or an attribute, wherever else it is read."""
        self.found.stores.append(holder)
        if isinstance(holder, ast.Subscript):
            self._store_in(holder.value, (_key(holder.slice), *inside))
        elif isinstance(holder, ast.Attribute):
            for other in self.program.nodes(ast.Attribute):
                if other.attr == holder.attr and isinstance(other.ctx, ast.Load):
                    self.value(other, inside)
        elif isinstance(holder, ast.Name) and (bindings := reaching(self.program, holder)):
            for binding in bindings:
                if not isinstance(binding, (ast.Name, ast.arg)):
                    raise _Escapes
                if (binding, inside) not in self._seen:
                    self._read_from(binding, inside)
                    for given in flow.passed(self.program, binding) if isinstance(binding, ast.arg) else ():
                        self._store_in(given, inside)
        else:
            raise _Escapes


def _works_on_the_host(callee: Value) -> bool:
    """For a method of a string, an array, a plot, a logger or a tokenizer."""
    owner, name = (callee.parts[0], callee.name) if callee.kind == "method" else (callee, "__call__")
    if owner.kind in ("constant", "array") or _HOST_METHODS.fullmatch(f"{owner.name} {name}"):
        return True
    return library.method(owner.kind, owner.name, name).does == "output"


def _is_only_looked_at(node: ast.expr, around: ast.AST) -> bool:
    tested = node is getattr(around, "test", None) or node in getattr(around, "ifs", ())
    return tested or isinstance(around, (ast.Expr, ast.FormattedValue)) or is_percent_format(around)


def _key(node: ast.expr | None) -> object:
    key = tree.constant(node)
    return key if isinstance(key, str) or (isinstance(key, int) and key >= 0) else _ANY


def _may_match(first: object, second: object) -> bool:
    return first is _ANY or second is _ANY or first == second
