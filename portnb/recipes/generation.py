"""Hugging Face's `generate` with the same graph for every token."""

import contextlib
import typing
import warnings

import torch
import torch_xla


def generate_on_xla(model: typing.Any, *args: typing.Any, **kwargs: typing.Any) -> typing.Any:
    """`model.generate` with a cache of fixed size. Only the forward pass runs on XLA, so no token compiles."""
    core, device = getattr(model, "get_base_model", lambda: model)(), model.device
    if device.type != "xla":
        return type(model).generate(model, *args, **kwargs)

    def moved(value: typing.Any, to: typing.Any) -> typing.Any:
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(to), value)

    def to_device(module: typing.Any, args: tuple, kwargs: dict) -> tuple:
        return moved(args, device), {k: v.to(device) if torch.is_tensor(v) else v for k, v in kwargs.items()}

    def to_host(module: typing.Any, args: tuple, output: typing.Any) -> None:
        torch_xla.sync()
        output.logits = output.logits.cpu()

    # A cache of fixed size must stay inside: it cannot be continued, and its attention covers unused places.
    own = {"past_key_values", "cache_implementation", "assistant_model", "prompt_lookup_num_tokens"}
    configs = filter(None, [core.generation_config, kwargs.get("generation_config")])
    settings = {k for config in configs for k, v in vars(config).items() if v}
    settings |= {k for k, v in kwargs.items() if v is not False}
    if core._can_compile_fullgraph and not settings & {*own, "return_dict_in_generate"}:
        kwargs |= {"cache_implementation": "static", "disable_compile": True}
    args, kwargs = moved(args, "cpu"), {k: v.cpu() if torch.is_tensor(v) else v for k, v in kwargs.items()}
    with contextlib.ExitStack() as hooks, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*on a device type different")
        for part in (core, core.get_encoder()) if core.config.is_encoder_decoder else (core,):
            hooks.enter_context(part.register_forward_pre_hook(to_device, with_kwargs=True))
        hooks.enter_context(core.register_forward_hook(to_host))
        return moved(type(model).generate(model, *args, **kwargs), device)
