"""Reports and graphs built by hand, and ways to read what was drawn."""

import difflib
import re
from base64 import b64decode
from dataclasses import replace
from xml.etree import ElementTree

from portnb.model import Check, Comparison, Finding, Fix, Graph, Node, Report, Step

CPU_NOTE = "This is XLA's CPU backend, not a TPU."
HOSTILE = '<script>alert("x")</script> $x^$ 模型'


def unified(name, old, new):
    return "\n".join(difflib.unified_diff(old.split("\n"), new.split("\n"), name, name, lineterm="")) + "\n"


def chain(length, marks=None, title="chain"):
    marks = marks or {}
    nodes = (
        Node(i, f"op{i}", "[2, 3]", "cpu", (i - 1,) if i else (), marks.get(i, "")) for i in range(length)
    )
    return Graph(title, tuple(nodes))


def training_step(blocks, device="cpu", mark="", sync=False):
    """The forward pass, backward pass and update of a residual network: about 21 nodes a block."""
    nodes = []

    def add(op, shape, *inputs, kind="op"):
        nodes.append(Node(len(nodes), op, shape, device, inputs, mark, kind))
        return len(nodes) - 1

    shape, weight_shape = "[32, 64, 56, 56]", "[64, 64, 3, 3]"
    x = add("images", shape, kind="input")
    saved, updates = [], []
    for block in range(blocks):
        skip = x
        for layer in (1, 2):
            weight = add(f"layer{block}.conv{layer}.weight", weight_shape, kind="input")
            saved.append((x, weight))
            x = add(
                "aten::relu", shape, add("aten::batch_norm", shape, add("aten::conv2d", shape, x, weight))
            )
        x = add("aten::add", shape, x, skip)
    grad = add("aten::nll_loss", "[]", x)
    for x, weight in reversed(saved):
        grad = add("aten::conv2d_backward", shape, add("aten::relu_backward", shape, grad), x, weight)
        moment = add("aten::lerp_", weight_shape, add("aten::sum", weight_shape, grad))
        updates.append(add("aten::sqrt", weight_shape, moment))
        updates[-1] = add("aten::addcdiv_", weight_shape, weight, updates[-1])
    if sync:
        nodes.append(Node(len(nodes), "torch_xla.sync()", "", device, tuple(updates), "added", "boundary"))
    return Graph(f"One training step on {device}", tuple(nodes))


def moved_model(blocks=16):
    return Comparison(
        (training_step(blocks, "cpu", "removed"),), (training_step(blocks, "xla:0", "added", True),)
    )


def attention():
    def graph(title, middle):
        nodes = [
            Node(0, "tokens", "[8, 16]", "cpu", kind="input"),
            Node(1, "aten::embedding", "[8, 16, 64]", "cpu", (0,)),
            *middle,
            Node(20, "aten::add", "[8, 16, 64]", "cpu", (1, middle[-1].id)),
            Node(21, "aten::layer_norm", "[8, 16, 64]", "cpu", (20,)),
        ]
        nodes += [Node(i, "aten::linear", "[8, 16, 64]", "cpu", (i - 1,)) for i in range(22, 60)]
        return Graph(title, tuple(nodes))

    slow = [
        Node(2, "aten::linear", "[16, 8, 192]", "cpu", (1,)),
        Node(3, "aten::scaled_dot_product_attention", "[8, 4, 16, 16]", "cpu", (2,)),
        Node(4, "aten::linear", "[8, 16, 64]", "cpu", (3,)),
    ]
    fast = Node(
        2, "aten::_native_multi_head_attention", "[8, 16, 64]", "cpu", (1,), "failing", where="In [2], line 9"
    )
    return Comparison(
        (
            graph("First invocation", [replace(n, mark="removed") for n in slow]),
            graph("Second invocation", [fast]),
        ),
        (graph("Both invocations", [replace(n, mark="added") for n in slow]),),
    )


def applied(graphs=None):
    old = 'device = "cuda" if torch.cuda.is_available() else "cpu"\nmodel = Net().to(device)'
    loop = "for x, y in loader:\n    loss = loss_fn(model(x), y)\n    loss.backward()\n    optimizer.step()"
    diff = unified("In [2]", old, "import torch_xla\ndevice = torch_xla.device()\nmodel = Net().to(device)")
    diff += unified("In [4]", loop, loop + "\n    torch_xla.sync()")
    fix = Fix(
        "safe", "Choose the XLA device, and end each step with `torch_xla.sync()`.", applied=True, diff=diff
    )
    cause = "`device` falls back to the CPU, because a TPU runtime has no CUDA."
    return Finding("The model would train on the CPU", cause, 2, 1, fix=fix, graphs=graphs, rule="device")


def offered(graphs=None, title="The last batch compiles again"):
    old = "loader = DataLoader(data, batch_size=64)"
    fix = Fix(
        "unsafe",
        "Drop the short last batch with `drop_last=True`.",
        risk="The model sees 17 fewer samples in each epoch.",
        waiting="It changes what the model sees.",
        diff=unified("In [3]", old, old.replace("64", "64, drop_last=True")),
    )
    return Finding(title, "`loader` ends in a batch of 17.", 3, 1, fix=fix, graphs=graphs, rule="short-batch")


def steps(before=6, after=24):
    slow = [Step(i, 0.4 + i / 20, 1, 2) for i in range(before)]
    fast = [
        Step(before + i, 0.004 + i % 3 / 2000 if i else 0.3, int(not i), 1, 0, True) for i in range(after)
    ]
    return (*slow, *fast)


CHECKS = (
    Check("loss", "matched", "within 1e-5"),
    Check("gradients", "differed", "first at `fc1.weight`, by 0.3"),
    Check("dropout masks", "not checked", "XLA has another random stream"),
)


def report(*findings, **fields):
    return Report(4, fields.pop("source", "train(model)"), "xla:0", CPU_NOTE, findings, **fields)


def labels(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def figures(html):
    return [
        b64decode(data).decode() for data in re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', html)
    ]
