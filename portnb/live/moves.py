"""Live actions: bring the kernel's objects to where edited source would have left them."""

from __future__ import annotations

import ast
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from portnb.live import frames, objects
from portnb.live.orphans import reconnect
from portnb.live.peek import MISSING
from portnb.model import Undo
from portnb.source import tree


def together(undos: Iterable[Undo | None]) -> Undo:
    """One function that takes back several actions, the last first."""
    kept = [undo for undo in undos if undo]

    def undo_all() -> None:
        for undo in reversed(kept):
            undo()

    return undo_all


def holders(module: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """What holds a module's parameters, by expression: optimizers, then lists such as are kept for clipping."""
    own = set(map(id, module.parameters()))
    found = {
        path: optimizer
        for path, optimizer in objects.optimizers(variables).items()
        if not own.isdisjoint(map(id, objects.tensors_in(optimizer)))
    }
    for name, value in objects.user_variables(variables):
        if (
            type(value) is list
            and not own.isdisjoint(map(id, value[:1000]))
            and all(map(objects.is_tensor, value))
        ):
            found[name] = value
    return found


def move_module(module: Any, device: Any, variables: Mapping[str, Any]) -> Undo | None:
    """Move a module, with the optimizers that hold its parameters and all that they have learned."""
    from portnb.recipes.placement import move_model_intact

    tensors = objects.tensors_in(module)
    if all(tensor.device.type == str(device).partition(":")[0] for tensor in tensors):
        return None
    held, home = holders(module, variables).values(), tensors[0].device
    references = [weakref.ref(item) for item in (module, *filter(objects.is_optimizer, held))]
    move_model_intact(module, device, *held)

    def undo() -> None:
        model, *optimizers = (reference() for reference in references)
        if model is not None:
            move_model_intact(model, home, *filter(None, optimizers))

    return undo


def moved(value: Any, device: Any, variables: Mapping[str, Any]) -> Any:
    """A value with its tensors on a device. One that learns goes on learning, under the same optimizers."""
    if objects.is_module(value):
        move_module(value, device, variables)
    elif objects.is_tensor(value) and value.layout == objects.lookup("torch.strided"):
        return _moved_tensor(value, device, variables)
    elif objects.is_graph(value):
        return value.to(device)
    elif type(value) in (list, tuple) and objects.tensors_in(value):
        return type(value)(moved(part, device, variables) for part in value)
    elif type(value) is dict and objects.tensors_in(value):
        return {key: moved(part, device, variables) for key, part in value.items()}
    return value


def _moved_tensor(tensor: Any, device: Any, variables: Mapping[str, Any]) -> Any:
    if not (tensor.is_leaf and tensor.requires_grad) or tensor.device.type == str(device).partition(":")[0]:
        return tensor.to(device)
    new = tensor.detach().to(device)
    new = type(tensor)(new) if objects.is_instance(tensor, "torch.nn.Parameter") else new.requires_grad_()
    new.grad = None if tensor.grad is None else tensor.grad.to(device)
    for optimizer in objects.optimizers(variables).values():
        if any(held is tensor for held in objects.tensors_in(optimizer)):
            reconnect(optimizer, {tensor: new})
    return new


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

    def move(self, device: Any, variables: Mapping[str, Any]) -> Undo | None:
        """Move what the variable holds. The undo moves back whatever it holds by then."""
        value = self.read()
        if objects.is_module(value):
            return move_module(value, device, variables)
        homes = [tensor.device for tensor in objects.tensors_in(value)]
        if not homes or objects.is_optimizer(value):
            return None
        self.write(moved(value, device, variables))
        namespace = variables.maps[-1] if isinstance(variables, ChainMap) else variables

        def undo() -> None:
            if self.read() is not MISSING:
                self.write(moved(self.read(), homes[0], namespace))

        return undo if self.lasts else None


def target_of(node: ast.AST) -> ast.expr | None:
    """The variable that an expression's statement assigns to, if it is the whole of what is assigned."""
    around = tree.parent(node)
    if isinstance(around, ast.Assign) and around.value is node:
        return around.targets[0]
    if isinstance(around, ast.AnnAssign) and around.value is node:
        return around.target
    return None
