"""Moving things between devices without losing anything."""

import torch


def move_model(
    model: torch.nn.Module, device: torch.device | str, *optimizers: torch.optim.Optimizer
) -> torch.nn.Module:
    """`model.to(device)`, which on XLA makes new parameters. This keeps their ties, hooks and optimizers."""
    slots = [
        (m, n, p)
        for m in model.modules()
        for n, p in m.named_parameters(recurse=False, remove_duplicate=False)
    ]
    states = [optimizer.state_dict() for optimizer in optimizers]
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
    for optimizer, state in zip(optimizers, states, strict=True):
        for group in optimizer.param_groups:
            group["params"] = [moved.get(parameter, parameter) for parameter in group["params"]]
        optimizer.load_state_dict(state)  # puts its state beside the parameters
    return model
