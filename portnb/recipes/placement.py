"""Moving things between devices without losing anything."""

import copy
import gc

import torch


def move_model(
    model: torch.nn.Module, device: torch.device | str, *optimizers: torch.optim.Optimizer
) -> torch.nn.Module:
    """`model.to(device)` makes new parameters on XLA. This keeps their ties and their optimizers."""
    slots = [(m, name, p) for m in model.modules() for name, p in m._parameters.items() if p is not None]
    model.to(device)
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module, name, old in slots:
        setattr(module, name, moved.setdefault(old, getattr(module, name)))
    for optimizer in optimizers:
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(p, p) for p in group["params"]]
        optimizer.load_state_dict(state)  # puts its state beside the parameters
    return model


def move_model_intact(
    model: torch.nn.Module, device: torch.device | str, *holders: object
) -> torch.nn.Module:
    """`model.to(device)` makes new parameters on XLA. This keeps their ties, hooks, optimizers and lists."""
    slots = [(m, name, p) for m in model.modules() for name, p in m._parameters.items() if p is not None]
    states = {h: h.state_dict() for h in holders if isinstance(h, torch.optim.Optimizer)}
    model.to(device)
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module, name, old in slots:
        setattr(module, name, moved.setdefault(old, getattr(module, name)))
    for before, after in moved.items():
        if after is not before:
            vars(after).update(vars(before))
            for hook in (before._backward_hooks or {}).values():
                after.register_hook(hook)
            for hook in (before._post_accumulate_grad_hooks or {}).values():
                after.register_post_accumulate_grad_hook(hook)
    groups = [group["params"] for optimizer in states for group in optimizer.param_groups]
    for held in groups + [holder for holder in holders if isinstance(holder, list)]:
        held[:] = [moved.get(parameter, parameter) for parameter in held]
    for optimizer, state in states.items():
        optimizer.load_state_dict(state)  # puts its state beside the parameters
    return model


def optimizers_of(model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Every optimizer that holds a parameter of the model, for where none is at hand by name."""
    own = set(model.parameters())
    found = [o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer)]
    return [o for o in found if any(own & set(g["params"]) for g in vars(o).get("param_groups", ()))]


def to_cpu(value: object) -> object:
    """A value with each of its tensors on the CPU, also inside lists, tuples, dicts and modules."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, torch.nn.Module):
        weights = {id(p): torch.nn.Parameter(p.detach().cpu(), p.requires_grad) for p in value.parameters()}
        return copy.deepcopy(value, weights).cpu()  # tied weights stay tied
    if isinstance(value, dict):
        moved = copy.copy(value)  # keeps its type, and a state dict's metadata
        moved.update({key: to_cpu(part) for key, part in value.items()})
        return moved
    if isinstance(value, (list, tuple)):
        return getattr(type(value), "_make", type(value))([to_cpu(part) for part in value])
    return value


def follow_the_move(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    """Hand an optimizer the parameters that a move of the model has made of its own. Its state is kept."""
    own, state = set(model.parameters()), optimizer.state_dict()
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    free = {new: new.detach().cpu() for new in model.parameters() if new not in held}
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            values = old.detach().cpu()
            alike = (new for new, its in free.items() if its.dtype == values.dtype and its.equal(values))
            if old not in own and (new := next(alike, None)) is not None:
                group["params"][index] = new
                del free[new]
    optimizer.load_state_dict(state)  # puts its state beside the parameters
