"""Moving things between devices without losing anything."""

import torch


def move_in_place(value: torch.nn.Module | torch.Tensor, device: torch.device | str) -> object:
    """`.to(device)` makes new parameters on XLA. This moves the old ones, so all that holds them follows."""
    import gc

    tensors = value.parameters() if isinstance(value, torch.nn.Module) else [value]
    kind = torch.device(device).type
    moving = [t for t in tensors if t.device.type != kind and t.is_leaf]
    for old in moving:
        new = old.data.to(device).requires_grad_(old.requires_grad)
        # The core of `torch.utils.swap_tensors`, which refuses an RNN's weights and those in a kept graph.
        if (grad := old.grad) is not None:
            torch._C._swap_tensor_impl(grad, grad.to(device))
        new.grad = grad
        torch._C._swap_tensor_impl(old, new)
        old._backward_hooks = old._backward_hooks  # registers them again
        old._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
        if old.requires_grad:  # a loss that was begun before the move still leads to the other tensor
            new.register_hook(lambda grad, moved=old: moved.backward(grad.to(moved.device)))
    learn = any(t.requires_grad for t in moving)
    for found in [o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer)] if learn else ():
        if set(moving) & set(vars(found).get("state", ())):
            groups = found.param_groups
            found.load_state_dict(found.state_dict())  # puts its state beside the parameters
            found.param_groups = groups
    return value.to(device) if isinstance(value, torch.nn.Module) else value


def to_keeping_parameters(value: torch.nn.Module | torch.Tensor, device: torch.device | str) -> object:
    """`value.to(device)` as on a GPU: a module keeps its parameters, and a tensor is copied."""
    return move_in_place(value, device) if isinstance(value, torch.nn.Module) else value.to(device)


def to_cpu(value: object) -> object:
    """A value with each of its tensors on the CPU, also inside lists, tuples, dicts and modules."""
    import copy

    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().requires_grad_(value.requires_grad and value.is_leaf)
        return (
            torch.nn.Parameter(data, value.requires_grad) if isinstance(value, torch.nn.Parameter) else data
        )
    if isinstance(value, torch.nn.Module):
        weights = {id(p): torch.nn.Parameter(p.detach().cpu(), p.requires_grad) for p in value.parameters()}
        return copy.deepcopy(value, weights).cpu()  # tied weights stay tied
    if isinstance(value, dict):
        moved = copy.copy(value)  # keeps its type, and a state dict's metadata
        for key, part in value.items():
            moved[key] = to_cpu(part)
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
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)  # puts its state beside the parameters
    optimizer.param_groups = groups
