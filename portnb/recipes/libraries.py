"""What Hugging Face's libraries and Lightning lack on XLA."""

import contextlib
import functools
import inspect
import os
import typing

import torch
import torch_xla


@contextlib.contextmanager
def weights_on_cpu(owner: typing.Any) -> typing.Iterator:
    """Meanwhile a model, or those of a pipeline, give CPU copies to whatever saves them. Ties are kept."""
    torch_xla.sync()
    copies: dict = {}

    def copy(layer: torch.nn.Module, state: dict, prefix: str, metadata: dict) -> None:
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if prefix + name in state:
                if id(tensor) not in copies:
                    copies[id(tensor)] = state[prefix + name].cpu()
                state[prefix + name] = copies[id(tensor)]

    models = [part for part in (owner, *vars(owner).values()) if isinstance(part, torch.nn.Module)]
    with contextlib.ExitStack() as hooks:
        for layer in torch.nn.ModuleList(models).modules():
            hooks.enter_context(layer.register_state_dict_post_hook(copy))
        yield owner


def with_own_checkpoints(trainer: typing.Any) -> typing.Any:
    """On XLA a Trainer saves bare weights. This one saves in its library's format, which can be loaded."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        with weights_on_cpu(trainer.model):
            trainer._save(output_dir)
        if trainer.args.push_to_hub and not _internal_call:
            trainer.push_to_hub(commit_message="Model save")

    trainer.save_model = save_model
    return trainer


def use_plain_checkpoints(trainer: typing.Any) -> None:
    """On XLA, Lightning cannot save a class among the hyperparameters. This saves CPU copies with torch."""

    def save_checkpoint(checkpoint: dict, path: str, storage_options: object = None) -> None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        torch_xla.sync()
        torch.save(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, checkpoint), path)

    writer = trainer.strategy.checkpoint_io  # a new one each time, until one is set
    writer.save_checkpoint, trainer.strategy.checkpoint_io = save_checkpoint, writer


def autocast_attention() -> None:
    """CUDA's autocast gives attention's inputs one dtype. This adds the same rule to XLA's."""
    name = "aten::scaled_dot_product_attention"

    def attention(*args: typing.Any, **kwargs: typing.Any) -> torch.Tensor:
        dtype = torch.get_autocast_dtype("xla")
        args = tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args)
        with torch.autocast("xla", enabled=False):
            return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastXLA"):
        torch.library.impl(name, "AutocastXLA", attention)


def with_float32_weights(arguments: typing.Any) -> typing.Any:
    """Keeps `fp16` and `bf16` from Accelerate, which on a TPU refuses one and narrows the weights for the other."""
    arguments.mixed_precision = os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
    return arguments


def with_xla_autocast(owner: typing.Any, precision: object = None) -> typing.Any:
    """Mixed precision for a Trainer or an Accelerator: bfloat16 arithmetic, with float32 weights."""
    autocast_attention()
    if hasattr(owner, "args"):  # Hugging Face's Trainer
        owner.accelerator.native_amp = bool(owner.args.fp16 or owner.args.bf16)
    elif hasattr(owner, "native_amp"):
        owner.native_amp = precision not in (None, "no")
    elif "16" in str(precision):  # Lightning's Trainer
        owner.precision_plugin.forward_context = functools.partial(torch.autocast, "xla")
    return owner


def without_inference_mode(owner: typing.Any) -> typing.Any:
    """XLA cannot run in inference mode, so a model's or a module's functions get `no_grad` in its place."""
    import types

    is_module = inspect.ismodule(owner)
    for name, function in inspect.getmembers(owner if is_module else type(owner), inspect.isfunction):
        held = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
        context = getattr(held.get("ctx_factory"), "__self__", None)
        if isinstance(context, torch.inference_mode) and context.mode:
            plain = torch.no_grad()(held["func"])
            setattr(owner, name, plain if is_module else types.MethodType(plain, owner))
    return owner


def with_cpu_inputs(
    function: typing.Callable, model: torch.nn.Module, *args: typing.Any, **kwargs: typing.Any
) -> typing.Any:
    """Call a function that gives a model tensors on the CPU. They are moved to the model as they arrive."""
    device = next(model.parameters()).device
    with model.register_forward_pre_hook(lambda _, inputs: tuple(x.to(device) for x in inputs)):
        return function(model, *args, **kwargs)
