"""What the first torch_xla API did, with ordinary autograd on today's torch-xla."""

import typing

import torch
import torch_xla


def copy_to_xla(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of a model on the XLA device. The original stays where it is."""
    import copy

    twin, device = copy.deepcopy(model), torch_xla.device()
    moved: dict = {}
    for module in twin.modules():  # `twin.to(device)` would untie shared weights, and refuses a trace
        for name, old in list(module.named_parameters(recurse=False)):
            new = torch.nn.Parameter(old.detach().to(device), old.requires_grad)
            setattr(module, name, moved.setdefault(old, new))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return twin


class WithLoss(torch.nn.Module):
    """A model and its loss as one module: `(inputs, target)` gives `(loss, output)`."""

    def __init__(self, model: torch.nn.Module, loss_fn: typing.Callable):
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, inputs: torch.Tensor, target: torch.Tensor) -> tuple:
        output = self.model(inputs)
        return self.loss_fn(output, target), output


class ModuleOnXla:
    """Runs a copy of a model on the XLA device. A call takes a tuple of inputs for each replica."""

    def __init__(self, model: torch.nn.Module):
        self.model, self.device = copy_to_xla(model), torch_xla.device()
        self.outputs: list[tuple] = []

    def __call__(self, *replicas: typing.Any) -> tuple:
        results = [self.model(*(x.to(self.device) for x in inputs)) for inputs in replicas]
        self.outputs = [tuple(r) if isinstance(r, (tuple, list)) else (r,) for r in results]
        return tuple(self.outputs)

    def backward(self, *replicas: typing.Any) -> None:
        """Set the weights' gradients from those of the last outputs, averaged over the replicas."""
        self.model.zero_grad()
        outputs = [y for replica in self.outputs for y in replica]
        gradients = [g for replica in replicas for g in replica]
        pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
        shares = [g.to(self.device) / len(replicas) for _, g in pairs]
        torch.autograd.backward([y for y, _ in pairs], shares)

    def parameters(self) -> list:
        """One list for each core in use."""
        return [self.parameters_list()]

    def parameters_list(self) -> list:
        return list(self.model.parameters())

    def parameters_buffers(self) -> list:
        return [self.parameters_buffers_list()]

    def parameters_buffers_list(self) -> list:
        return [*self.model.parameters(), *self.model.buffers()]


class ModelOnXla(ModuleOnXla):
    """Trains and tests a copy of a model on the XLA device. Its replicas take turns on one core."""

    def __init__(self, model: torch.nn.Module, loss_fn: typing.Callable | None = None, replicas: int = 1):
        super().__init__(model if loss_fn is None else WithLoss(model, loss_fn))
        self.has_loss, self.replicas, self.epoch = loss_fn is not None, replicas, 0
        self.gradients: list = []

    def __call__(self, *inputs: typing.Any) -> tuple:
        if not self.has_loss and self.replicas == 1:
            return tuple(y.detach().cpu() for y in super().__call__(inputs)[0])
        outputs = super().__call__(*inputs)
        if self.has_loss and torch.is_grad_enabled():
            super().backward(*([torch.ones_like(loss), None] for loss, _ in outputs))
            self.gradients = [(p, p.grad) for p in self.parameters_list()]
        return tuple(tuple(y.detach() for y in replica) for replica in outputs)

    def backward(self, outputs: typing.Any) -> None:
        """Send `outputs[i].grad` back to the weights. With a loss, the call has worked them out already."""
        if self.has_loss:
            for parameter, gradient in self.gradients:
                parameter.grad = gradient
        else:
            replicas = [outputs] if self.replicas == 1 else outputs
            super().backward(*([y.grad for y in replica] for replica in replicas))

    def steps(self, loader: typing.Iterable, batch_size: int) -> typing.Iterator[list]:
        """A batch for each replica at a time, up to the first short batch."""
        batches = []
        for inputs, target in loader:
            if len(inputs) != batch_size:
                return
            batches.append((inputs, target))
            if len(batches) == self.replicas:
                yield batches
                batches = []

    def train(
        self,
        samples_loader: typing.Iterable,
        optimizer: torch.optim.Optimizer,
        batch_size: int,
        log_interval: int | None = 1,
        log_fn: typing.Callable | None = print,
        metrics_debug: bool = False,
    ) -> float | None:
        """Train for one epoch. Returns the last loss that was logged."""
        self.epoch, logged = self.epoch + 1, None
        for step, batches in enumerate(self.steps(samples_loader, batch_size)):
            loss = torch.stack([outputs[0].sum() for outputs in self(*batches)]).mean()
            optimizer.step()
            torch_xla.sync()
            if log_fn is not None and log_interval is not None and step % log_interval == 0:
                if metrics_debug:
                    from torch_xla.debug import metrics

                    log_fn(metrics.metrics_report())
                logged = loss.item()
                log_fn(f"Epoch {self.epoch}, step {step}: loss {logged:.6f}")
        return logged

    def test(
        self,
        samples_loader: typing.Iterable,
        eval_fn: typing.Callable,
        batch_size: int,
        log_fn: typing.Callable | None = print,
    ) -> float:
        """The accuracy in percent. `eval_fn(output, target)` gives a batch's summed loss and its hits."""
        total, correct, count = 0.0, 0, 0
        for batches in self.steps(samples_loader, batch_size):
            with torch.no_grad():
                outputs = self(*batches)
            torch_xla.sync()
            for (_, output), (_, target) in zip(outputs, batches, strict=True):
                loss, hits = eval_fn(output.cpu(), target.cpu())
                total, correct, count = total + loss, correct + hits, count + batch_size
        if log_fn is not None:
            log_fn(f"Test: mean loss {total / count:.4f}, {correct} of {count} correct")
        return 100.0 * correct / count


def loss_and_hits(loss_fn: typing.Callable) -> typing.Callable:
    """A classifier's `eval_fn`: the summed loss of a batch, and how many of it were right."""

    def evaluate(output: torch.Tensor, target: torch.Tensor) -> tuple[float, float]:
        hits = output.argmax(1).flatten() == target.flatten()
        return loss_fn(output, target, reduction="sum").item(), hits.sum().item()

    return evaluate


def set_optimizer_option(optimizer: torch.optim.Optimizer, name: str, value: typing.Any) -> None:
    """Set an option such as `lr` in each group. A function is applied to the old value."""
    for group in optimizer.param_groups:
        if name in group:
            group[name] = value(group[name]) if callable(value) else value
