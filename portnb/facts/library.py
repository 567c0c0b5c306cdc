"""What libraries' functions and methods do. Whatever is not listed here is unknown.

torch's own ops come from `torch_ops.json`, which `scripts/torch_ops.py` writes from their schemas and tags.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from portnb.facts.values import Kind

Does = Literal[
    "nothing",
    "draw",  # takes random numbers
    "seed",
    "switch",  # sets a mode for good, unless it is used in a `with`
    "write",  # changes its object, or its first argument
    "write all",  # and all that that holds
    "gradients",  # changes `.grad`
    "clear",  # sets `.grad` to None
    "output",  # prints, logs, plots or saves
    "exit",
    "unknown",
]


@dataclass(frozen=True)
class Behaviour:
    does: Does = "nothing"
    gives: Kind = "unknown"
    # Its result is new, may be (a view of) its object or first argument, is one of its items, or a deep copy of it.
    result: Literal["new", "view", "item", "copy"] = "new"


UNKNOWN = Behaviour("unknown")
NEED_THE_CPU = re.compile(r"(numpy|sklearn|matplotlib|pandas|scipy|seaborn|torch\.utils\.data)\.")
# The `forward` of these libraries' modules changes nothing but running statistics, and may draw.
MODEL_LIBRARIES = re.compile(
    r"(torch\.(nn|jit|_dynamo)|torch_xla|torchvision|torchaudio|timm|transformers|diffusers|peft|torch_geometric"
    r"|sentence_transformers|einops|portnb\.recipes)\."
)
PASSING_LAYERS = re.compile(
    r".*\.(Identity|Flatten|Unflatten|\w*Dropout\w*)"
)  # these may give their input back
DRAWING_LAYERS = re.compile(r"torch\.nn\.(.*(Dropout|RReLU|Lazy|Attention|Transformer|RNN|LSTM|GRU|Frac)\w*)")
# These convert their arguments before they act, so a call that fails in them has done nothing.
ATOMIC_LIBRARIES = re.compile(
    r"(torch(?!\.(optim|distributed|multiprocessing))|torch_xla(?!\.distributed)|torchvision|numpy|scipy|sklearn"
    r"|pandas|matplotlib|seaborn|PIL|einops|safetensors)(\.|$)"
)
# Except for an op that falls back to the CPU and writes to a CPU tensor: that has been written when this is raised.
FAILED_COPY_BACK = r"'aten::_copy_from_and_resize' with arguments from the 'CPU' backend"
ABSENT_PACKAGES = re.compile(r"torch[_.](mlu|npu)\b|torch_xla|_XLAC")  # or their old parts
# What asks about or sets up an accelerator that is not here, and changes no value of the user's.
ACCELERATOR_TOOLS = re.compile(
    r"(torch|torch_mlu|torch_npu)\.(cuda|mlu|npu)\.(?!\w*Tensor|amp|comm|nccl|make_graphed)[\w.]+"
    r"|torch\.backends\.(cuda|cudnn|mps)\.[\w.]+|torch_mlu\.core\.mlu_model\.(set_\w+|mlu_device)"
    r"|\.(record_stream|share_memory_?)"
)
XRT_SETTINGS = re.compile(r"COLAB_TPU_ADDR|XRT_(TPU_CONFIG|DEVICE_MAP|WORKERS)|TPU_NAME")
HTTP = re.compile(r"(requests|urllib)\.[\w.]+|json|raise_for_status")
SETUP_COMMANDS = re.compile(r"pip3?\s+(-\S+\s+)*(un)?install|env-setup|torch[-_]xla|tpu[-_](pytorch|client)")
REMARKS = re.compile(r"print|warnings\.warn|logging\.(info|debug|warning|error)|sys\.exit|exit|quit")

# The first pattern that matches decides.
_FUNCTIONS = [
    (r"sys\.exit|exit|quit|os\._exit", Behaviour("exit")),
    (
        r"print|display|pprint\..*|warnings\.warn|logging\.(info|debug|warning|error)|wandb\.log|tqdm\..*\.write"
        r"|IPython\..*display.*|sys\.std(out|err)\.(write|flush)|torch_xla\..*\.(master_print|save)|torch\.save"
        r"|mlflow\.log_metrics?|numpy\.save\w*|torchvision\.utils\.save_image",
        Behaviour("output", "constant"),
    ),
    (r"logging\.getLogger", Behaviour(gives="object")),
    (
        r"(matplotlib|pylab|seaborn)\..*|(_?io\.)?open|torch\.utils\.tensorboard\..*",
        Behaviour("output", "object"),
    ),
    (
        r"(torch|torch_xla|numpy|random)\.(.*\.)?(manual_seed\w*|seed|set_rng_state)",
        Behaviour("seed", "constant"),
    ),
    (
        r"torch\.nn\.utils\.(clip_grad\.)?clip_grad_\w+|torch\.autograd\.backward",
        Behaviour("gradients", "tensor"),
    ),
    (r"torch\.(autograd\.)?set_grad_enabled", Behaviour("switch", "constant")),
    (r"torch_xla\..*\.optimizer_step", Behaviour("write all", "tensor")),
    (
        r"setattr|delattr|(numpy\.)?random\.shuffle|numpy\.(copyto|put\w*|fill_diagonal|place|\w+\.at)",
        Behaviour("write"),
    ),
    (r"torch\._foreach_\w+_", Behaviour("write all")),
    (r"torch\.nn\.init\.\w+_", Behaviour("write", "tensor", "view")),
    (r"next", Behaviour(result="item")),  # it consumes its iterator, as any function that is given one does
    (r"min|max|getattr", Behaviour(result="item")),
    (r"iter|zip|enumerate|map|filter|reversed|itertools\..*", Behaviour(gives="iterator")),
    (r"tqdm\..*", Behaviour(gives="object")),
    (r"list|tuple|dict|set|sorted|collections\.\w+|copy\.copy", Behaviour(gives="container")),
    (
        r"len|int|float|bool|str|repr|format|round|range|slice|isinstance|issubclass|hasattr|callable|any|all"
        r"|divmod|ord|chr|id|type|(math|string|statistics|datetime|os\.path)\..*|json\.dumps|gc\.collect"
        r"|os\.(getenv|environ\.get|cpu_count)|multiprocessing\.cpu_count|torch\.distributed\.get_\w+"
        r"|time\.(time|perf_counter|monotonic|process_time|strftime)|timeit\.default_timer"
        r"|\w+(Error|Exception|Warning)|StopIteration|torch\.(device|Size|finfo|iinfo|is_\w+|get_\w+|numel)"
        r"|torch\.(no_grad|enable_grad|inference_mode|(.*\.)?autocast|nn\.attention\..*)|contextlib\.nullcontext"
        r"|torch\.cuda\.(is_\w+|device_count|get_device_\w+|\w*memory_\w+|synchronize|empty_cache)"
        r"|torch_xla\.(.*\.)?(device|xla_device|sync|mark_step|wait_device_ops|world_size|global_ordinal)",
        Behaviour(gives="constant"),
    ),
    (r"sum|abs|pow", Behaviour(gives="tensor")),  # or a number, of which less can be true
    (r"random\.(choice|choices|sample)", Behaviour("draw", result="item")),
    (r"random\.[a-z]\w*", Behaviour("draw", "constant")),
    (r"numpy\.random\.(default_rng|Generator|RandomState)", Behaviour(gives="object")),
    (r"numpy\.random\.[a-z]\w*", Behaviour("draw", "array")),
    (
        r"numpy\.(as\w+|reshape|ravel|squeeze|expand_dims|transpose|\w+axe?i?s|atleast_\w+|broadcast_\w+|\w*split"
        r"|flip\w*|diag\w*|real|imag|rot90|nan_to_num|lib\..*)",
        Behaviour(gives="array", result="view"),
    ),
    (r"numpy\.(?!load|set|memmap|from).*|scipy\.(?!io).*|sklearn\.metrics\..*", Behaviour(gives="array")),
    (
        r"torch\.(nn\.(parameter\.)?Parameter|autograd\.Variable|from_numpy|asarray|\w*Tensor)",
        Behaviour(gives="tensor", result="view"),
    ),
    (r"einops\.\w+|torch\.einsum", Behaviour(gives="tensor", result="view")),
    (r"torch\.(optim|.*\.syncfree)\.(?!lr_scheduler|swa_utils).*", Behaviour(gives="optimizer")),
    (r"torch\.nn\.(\w+\.)*[A-Z]\w*|torchvision\.models\..*|timm\.create_model", Behaviour("draw", "module")),
    (
        r"(transformers|diffusers)\..*(Model|For[A-Z])\w*(\.from_\w+)?|peft\.get_peft_model",
        Behaviour("draw", "module"),
    ),
    (r"copy\.deepcopy", Behaviour(result="copy")),
    (r"torch\.load", Behaviour()),
    (
        r"(sklearn|PIL|librosa(?!\.display)|skimage(?!\.draw))\..*|wandb\.[A-Z]\w+",
        Behaviour("draw", "object"),
    ),
    (r"torch\.compile", Behaviour(result="view")),
    (
        r"torch\.utils\.checkpoint\..*|torch\.(func|autograd\.functional)\..*|torch\.autograd\.grad",
        Behaviour(gives="tensor"),
    ),
    (r"torch\.(jit\.(trace\w*|script)|export\.export)", Behaviour(gives="object")),
    (r"torch\.utils\.data\..*|torchvision\.transforms\.(v2\.)?[A-Z]\w*", Behaviour("draw", "object")),
    (
        r"torch\.(distributions\..*|optim\.lr_scheduler\..*|.*GradScaler|Generator)|pandas\.[A-Z]\w+",
        Behaviour(gives="object"),
    ),
    (
        r"torch\.nn\.functional\.(gumbel_softmax|dropout\dd|multi_head_attention_forward)",
        Behaviour("draw", "tensor", "view"),
    ),
    (
        r"torch\.(nn\.functional|_C\._\w+|linalg|fft|special|sparse|nn\.utils\.rnn)\.\w*[^_]|torch\.(tensor|sparse_\w+)"
        r"|torchvision\.(ops|transforms\.(v2\.)?functional|utils)\.\w+|torch_geometric\.(utils|nn)\.[a-z].*"
        r"|torch_scatter\..*|(torchaudio|torchmetrics)\.functional\..*",
        Behaviour(gives="tensor"),
    ),
]
# By the kind of object, or by its class's dotted name, and then by the method's own.
_METHODS = [
    ("constant", r".*", Behaviour(gives="constant")),
    ("tensor", r"backward", Behaviour("gradients", "constant")),
    ("tensor", r"register_\w+", Behaviour("write")),
    (
        "tensor|array",
        r"item|tolist|size|dim|ndimension|numel|nelement|is_\w+|__\w+__",
        Behaviour(gives="constant"),
    ),
    ("tensor", r"numpy", Behaviour(gives="array", result="view")),
    (
        "tensor",
        r"type|type_as|float|double|half|bfloat16|long|int|short|byte|char|bool|xla",
        Behaviour(gives="tensor", result="view"),
    ),
    ("array", r"fill|sort|resize|put|itemset|partition|setfield|setflags", Behaviour("write")),
    (
        "array",
        r"reshape|ravel|view|squeeze|transpose|swapaxes|diagonal",
        Behaviour(gives="array", result="view"),
    ),
    ("array", r"(?!tofile|dump).*", Behaviour(gives="array")),
    ("container", r"pop\w*|setdefault", Behaviour("write", result="item")),
    (
        "container",
        r"append\w*|extend\w*|insert|remove|clear|update|reverse|sort|add|discard|rotate",
        Behaviour("write", "constant"),
    ),
    ("container", r"get", Behaviour(result="item")),
    ("container", r"items|values|keys|copy|most_common", Behaviour(gives="container")),
    ("container", r"index|count", Behaviour(gives="constant")),
    ("module|optimizer", r"zero_grad", Behaviour("clear", "constant")),
    (
        "module",
        r"(named_)?(parameters|buffers|modules|children)|state_dict|items|values|keys",
        Behaviour(gives="container"),
    ),
    (
        "module",
        r"train|eval|to|cpu|cuda|float|double|half|bfloat16|requires_grad_|apply",
        Behaviour("write all", result="view"),
    ),
    ("module", r"flatten_parameters", Behaviour(gives="constant")),
    ("module", r"register_\w+|add_module|append|extend", Behaviour("write")),
    ("module", r"load_state_dict", Behaviour("write all")),
    ("module", r"generate", Behaviour("draw", "tensor")),
    ("optimizer", r"state_dict", Behaviour(gives="container")),
    ("optimizer", r"step|load_state_dict|add_param_group", Behaviour("write all", "tensor")),
    (r"torch\.optim\.lr_scheduler\..*", r"get_last_lr|state_dict", Behaviour(gives="constant")),
    (r"torch\.optim\.lr_scheduler\..*", r"step", Behaviour("write all", "constant")),
    (r"torch\..*GradScaler", r"scale|get_scale", Behaviour(gives="tensor")),
    (r"torch\..*GradScaler", r"step|unscale_|update", Behaviour("write all", "constant")),
    (r"numpy\.random\..*", r"(?!shuffle|spawn).*", Behaviour("write", "array")),  # it moves on its own stream
    (r"torch\.distributions\..*", r"r?sample", Behaviour("draw", "tensor")),
    (r"torch\.distributions\..*", r".*", Behaviour(gives="tensor")),
    (r"torchvision\.transforms\..*", r"__call__", Behaviour("draw", "tensor")),
    (
        r"transformers\..*(Tokenizer|BatchEncoding).*",
        r"__call__|(batch_)?(en|de)code|to|convert_\w+",
        Behaviour(gives="tensor"),
    ),
    (r"torch_geometric\.data\..*|abc\.\w*Batch", r"to|cpu", Behaviour(result="view")),
    (r"torch\.autograd\.function\..*", r"save_for_\w+|mark_\w+", Behaviour(gives="constant")),
    (r"tqdm\..*|logging\..*|matplotlib\..*|.*tensorboard.*|wandb\..*", r".*", Behaviour("output", "object")),
    (r"sklearn\..*", r"predict\w*|(inverse_)?transform|score|decision_function", Behaviour(gives="array")),
    (r"sklearn\..*", r"(partial_)?fit\w*", Behaviour("write")),
    (r"(io\.)?open|_io\..*", r"write|flush", Behaviour("output", "constant")),
    (
        r"pandas\..*",
        r"(?!to_(?!numpy|list)|plot|hist|pop|insert|update|sample).*",
        Behaviour(gives="object", result="view"),
    ),
]


@cache
def _ops() -> dict[str, frozenset[str]]:
    listed = json.loads(Path(__file__).with_name("torch_ops.json").read_bytes())
    return {kind: frozenset(names.split()) for kind, names in listed.items()}


def _op(name: str) -> Behaviour:
    ops = _ops()
    if name in ops["mutates"]:
        return Behaviour("write", "tensor", "view")
    if name not in ops["all"]:
        return UNKNOWN
    return Behaviour(
        "draw" if name in ops["draws"] else "nothing", "tensor", "view" if name in ops["views"] else "new"
    )


@cache
def function(dotted: str) -> Behaviour:
    listed = next((behaviour for pattern, behaviour in _FUNCTIONS if re.fullmatch(pattern, dotted)), None)
    home, _, name = dotted.rpartition(".")
    if home == "torch.nn.functional" and (op := _op(name)) != UNKNOWN:
        return op
    return listed or (_op(name) if home in ("torch", "torch.Tensor", "torch.functional") else UNKNOWN)


@cache
def method(kind: Kind, owner: str, name: str) -> Behaviour:
    """`owner` is the dotted name of the object's class, or of the function that made it."""
    subject = owner if kind in ("object", "iterator") else kind
    for owners, names, behaviour in _METHODS:
        if re.fullmatch(owners, subject) and re.fullmatch(names, name):
            return behaviour
    return _op(name) if kind == "tensor" else UNKNOWN
