"""Live actions: bring the kernel's objects to where edited source would have left them."""

from __future__ import annotations

import ast
import operator
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from portnb.live import frames, objects
from portnb.live.peek import MISSING
from portnb.model import Undo
from portnb.source import tree

moved_in_place: weakref.WeakSet[Any] = weakref.WeakSet()  # modules, whose source may still say `.to`


def together(undos: Iterable[Undo | None]) -> Undo:
    """One function that takes back several actions, the last first."""
    kept = [undo for undo in undos if undo]

    def undo_all() -> None:
        for undo in reversed(kept):
            undo()

    return undo_all


def in_place(value: Any, device: Any) -> Undo | None:
    """Move a module or a leaf tensor. It stays the object that it was, and its optimizers' state goes along."""
    from portnb.recipes.placement import move_in_place

    tensors = objects.tensors_in(value)
    if all(tensor.device.type == str(device).partition(":")[0] for tensor in tensors):
        return None
    home, reference = tensors[0].device, weakref.ref(value)
    move_in_place(value, device)
    if objects.is_module(value):
        moved_in_place.add(value)

    def undo() -> None:
        if (kept := reference()) is not None:
            move_in_place(kept, home)

    return undo


def moved(value: Any, device: Any, *, copy: bool = True) -> Any:
    """A value with its tensors on a device. What learns moves in place, and without `copy` all else does too."""
    is_dense = objects.is_tensor(value) and value.layout == objects.lookup("torch.strided")
    if objects.is_module(value) or (is_dense and value.is_leaf and (value.requires_grad or not copy)):
        in_place(value, device)
    elif is_dense or objects.is_graph(value):
        return value.to(device)
    elif type(value) in (list, tuple) and objects.tensors_in(value):
        parts = type(value)(moved(part, device, copy=copy) for part in value)
        return value if all(map(operator.is_, parts, value)) else parts
    elif type(value) is dict and objects.tensors_in(value):
        entries = {key: moved(part, device, copy=copy) for key, part in value.items()}
        return value if all(map(operator.is_, entries.values(), value.values())) else entries
    return value


class Variable:
    """A place that holds a value: a name in a frame or a namespace, an attribute, or an item."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], lasts: bool = True):
        self.read, self.write = read, write
        self.lasts = lasts  # a frame's variable is gone by the time of an undo, which must not keep it alive

    @classmethod
    def item(cls, owner: Any, key: Any) -> Variable:
        read = (lambda: owner.get(key, MISSING)) if isinstance(owner, dict) else (lambda: owner[key])
        return cls(read, lambda value: owner.__setitem__(key, value))

    @classmethod
    def attribute(cls, owner: Any, name: str) -> Variable:
        frozen = getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False)
        setter = object.__setattr__ if frozen else setattr
        return cls(lambda: getattr(owner, name, MISSING), lambda value: setter(owner, name, value))

    @classmethod
    def local(cls, frame: FrameType, name: str) -> Variable:
        return cls(
            lambda: frames.locals_of(frame).get(name, MISSING),
            lambda value: frames.write(frame, {name: value}),
            lasts=False,
        )

    def set(self, value: Any) -> Undo | None:
        """For small values, such as a device: the old one is kept for undo."""
        old = self.read()
        self.write(value)

        def undo() -> None:
            if self.read() is value and old is not MISSING:
                self.write(old)

        return undo if self.lasts else None

    def move(self, device: Any, *, copy: bool = True) -> Undo | None:
        """Move what the variable holds. The undo moves back whatever it holds by then."""
        value = self.read()
        if objects.is_module(value):
            return in_place(value, device)
        homes = [tensor.device for tensor in objects.tensors_in(value)]
        if not homes or objects.is_optimizer(value):
            return None
        self.write(moved(value, device, copy=copy))

        def undo() -> None:
            if self.read() is not MISSING:
                self.write(moved(self.read(), homes[0], copy=copy))

        return undo if self.lasts else None


def target_of(node: ast.AST) -> ast.expr | None:
    """The variable that an expression's statement assigns to, if it is the whole of what is assigned."""
    around = tree.parent(node)
    if isinstance(around, ast.Assign) and around.value is node:
        return around.targets[0]
    if isinstance(around, ast.AnnAssign) and around.value is node:
        return around.target
    return None
