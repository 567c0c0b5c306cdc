"""Live actions: bring the kernel's objects to where edited source would have left them."""

from __future__ import annotations

import ast
import operator
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from portnb.live import frames, holders, objects
from portnb.live.peek import MISSING
from portnb.model import Undo
from portnb.source import scopes, tree

moved_in_place: weakref.WeakSet[Any] = weakref.WeakSet()  # modules, whose source may still say `.to`
optimizers_at_moves: weakref.WeakSet[Any] = weakref.WeakSet()  # those that there were by then
watched: weakref.WeakSet[Any] = weakref.WeakSet()  # the layers that portnb has moved, or seen about to move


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
        optimizers_at_moves.update(holders.every_optimizer())
        moved_in_place.add(value)
        watched.update(value.modules())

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


def start_within(view: Any, tensor: Any) -> int | None:
    """Where a view begins among a CPU tensor's elements, if it is one run of them and outside any graph."""
    if (
        not objects.is_tensor(view)
        or view.requires_grad
        or objects.is_lazy(tensor)
        or view.dtype != tensor.dtype
    ):
        return None
    if not all(
        t.is_cpu and t.layout == objects.lookup("torch.strided") and t.is_contiguous() for t in (view, tensor)
    ):
        return None
    start = (view.data_ptr() - tensor.data_ptr()) // tensor.element_size()
    return start if 0 <= start <= tensor.numel() - view.numel() else None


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

    def move(self, device: Any, *, copy: bool = True, views: Iterable[Any] = ()) -> Undo | None:
        """Move what the variable holds, with views of it. The undo moves back whatever it holds by then."""
        links = [
            (weakref.ref(view), index, start)
            for index, tensor in enumerate(objects.tensors_in(self.read()))
            for view in views
            if (start := start_within(view, tensor)) is not None
        ]
        undo = self._move(device, copy)
        if not links:
            return undo
        bases = self._link(links)

        def undo_both() -> None:
            same = list(map(id, objects.tensors_in(self.read()))) == [id(base()) for base in bases]
            together([undo])()
            self._link(links if same else [])

        return undo_both

    def _link(self, links: list[tuple[Any, int, int]]) -> list[Any]:
        tensors = objects.tensors_in(self.read())
        for reference, index, start in links:
            if (view := reference()) is not None and view is not tensors[index]:
                part = tensors[index].detach().view(-1)[start : start + view.numel()]
                objects.lookup("torch._C._swap_tensor_impl")(view, part.view(view.shape))
        return list(map(weakref.ref, tensors))

    def _move(self, device: Any, copy: bool) -> Undo | None:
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
    """The variable that an expression is assigned to, also in `a, b = x, y`."""
    around = tree.parent(node)
    if isinstance(around, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and around.value is node:
        return around.targets[0] if isinstance(around, ast.Assign) else around.target
    targets = getattr(target_of(around), "elts", ()) if isinstance(around, (ast.Tuple, ast.List)) else ()
    return next((target for target in targets if scopes.assigned(target) is node), None)
