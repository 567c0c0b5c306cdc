"""An op meets a tensor on the CPU and one on XLA. It may raise, each in its own words, or return a broken tensor."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
TRAINED = """
CHOOSE
BUILD
for x, y in batches:
    MOVE
    STEP
out = model(x).detach()
ids = out.argmax(1)
"""
AUTOENCODER = """
model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.ConvTranspose2d(2, 1, 3), nn.Sigmoid())
batches = [(torch.rand(2, 1, 6, 6), torch.rand(2, 1, 6, 6)) for _ in range(3)]
image = torch.rand(1, 1, 6, 6)
BUILD
LOOP
---
"""
RAISES = {
    "ops with a message of their own": """
grid = torch.meshgrid(torch.arange(3.0), out[0], indexing="ij")[0]
quartiles = torch.quantile(out, torch.tensor([0.25, 0.5]))
picked = torch.take_along_dim(out, torch.zeros(4, 1).long(), 1)
made = out.new(torch.ones(2))
torch.testing.assert_close(out, torch.tensor(out.tolist()))
""",
    "a one-hot matrix, in a broad try": """
hot = torch.zeros(4, 2)
try:
    hot[range(4), ids] = 1
except Exception:
    print("log: gave up")
""",
    "a gradient penalty that has run on the CPU": """
def penalty(critic, rows):
    rows = rows.clone().requires_grad_()
    scores = critic(rows)
    ones = torch.FloatTensor(4, 2).fill_(1.0)
    return torch.autograd.grad(scores, rows, grad_outputs=ones, create_graph=True)[0].pow(2).mean()
first = penalty(copy.deepcopy(model).cpu(), x.cpu()).item()
for x, y in batches:
    MOVE
    opt.zero_grad(); penalty(model, x).backward(); opt.step()
""",
    "two backward passes with a sign each": """
one = torch.FloatTensor([1])
minus = one * -1
for x, y in batches:
    MOVE
    opt.zero_grad()
    model(x).mean().view(1).backward(one)
    model(x * 2).mean().view(1).backward(minus)
    opt.step()
""",
    "a typed constructor with a device": "start = torch.Tensor([[1, 2]], device=device).long() + ids[:2]",
    "weights from a vector": "nn.utils.vector_to_parameters(torch.arange(32.0), model.parameters())",
    "an average whose counter is on the CPU": """
average = torch.optim.swa_utils.AveragedModel(model)
scores = average(batches[0][0]).detach()
""",
    "the first of a model's results, which also hold its input": """
class Tracing(nn.Linear):
    def forward(self, rows):
        return F.linear(rows, self.weight), [rows]
nets, probe = [Tracing(3, 2).to(device)], torch.ones(4, 3)
firsts = [net(probe)[0] for net in nets]
total = probe.data.numpy().sum() + firsts[0].data.numpy().sum()
""",
    "a number among the operands, in a notebook that is watched for complex128": """
before = torch.copysign(out, -2)
spectrum = torch.fft.fft(out.double()).cpu().abs()
after = torch.copysign((out * 5).long(), -2.5)
""",
}
MOVED = {
    "called": "shown = model(image).detach().cpu().numpy()",
    "by a layer": "shown = model[0](image).detach().numpy()",
    "by `forward`": "shown = model.forward(image).tolist()",
    "in a helper": "def show(net, x): return net(x).detach().numpy()\nshown = show(model, image)",
}
UNWRAPPED = {
    "a convolution": "shown = F.conv2d(image, model[0].weight).detach().cpu().numpy()",
    "a loss": "shown = F.binary_cross_entropy_with_logits(model(image), image).detach().numpy()",
    "a first operand with no axes": "shown = np.array(torch.hypot(torch.tensor(3.0), model[0].bias.data))",
    "a view whose base has changed": """
whole = torch.hypot(torch.ones(2), model[0].bias.data)
part = whole[1:]
whole *= 2
shown = part.tolist()
""",
    "under inference_mode": "with torch.inference_mode():\n    shown = F.conv2d(image, model[0].weight).numpy()",
    "kept by a function, and read in a plain cell": """
import types
box = types.SimpleNamespace()
def main(): box.kept = F.conv2d(image, model[0].weight).detach()
---
main()
---
# plain
shown = vars(box).pop("kept").numpy()
""",
    "kept in an object, and read in a plain cell": """
import types
box = types.SimpleNamespace()
---
box.kept = F.conv2d(image, model[0].weight).detach()
---
# plain
shown = vars(box).pop("kept").numpy()
""",
}


@pytest.mark.parametrize("name", RAISES)
def test_the_error_is_repaired(name):
    verdict = judge(cells(TRAINED + RAISES[name]))
    assert verdict.outcome == "repaired", verdict.detail


def test_a_vector_that_the_weights_would_share_is_not_copied():
    code = "vector = torch.zeros(32)\nnn.utils.vector_to_parameters(vector, model.parameters())\nvector += 1"
    verdict = judge(cells(TRAINED + code + "\nscores = model(x).detach()"))
    assert verdict.outcome == "stopped", verdict.detail


@pytest.mark.parametrize("name", [*MOVED, *UNWRAPPED])
def test_an_array_has_the_values_of_the_cpu(name):
    verdict = judge(cells(AUTOENCODER + (MOVED | UNWRAPPED)[name]))
    assert verdict.outcome == "repaired", verdict.detail
    assert ("correct_mixed_results()" in "".join(verdict.runs["ported"].sources)) == (name in UNWRAPPED)


def test_a_broken_tensor_that_is_copied_is_named():
    verdict = judge(cells(AUTOENCODER + "kept = copy.deepcopy(F.conv2d(image, model[0].weight).detach())"))
    assert verdict.outcome == "stopped"
    assert "mixed-result" in verdict.detail


def test_a_convolution_that_is_all_on_the_cpu_is_left_alone():
    code = "shown = F.conv2d(image, torch.ones(1, 1, 3, 3)).numpy()"
    verdict = judge(cells(AUTOENCODER + code))
    assert verdict.outcome == "repaired", verdict.detail
    assert verdict.runs["ported"].sources[-1].strip() == code


def test_a_model_that_calls_itself_gets_its_input_moved():
    code = """
class Showing(nn.Conv2d):
    def show(self):
        return self(torch.ones(1, 1, 6, 6)).detach().numpy()
shown = Showing(1, 1, 3).to(model[0].weight.device).show()
"""
    verdict = judge(cells(AUTOENCODER + code))
    assert verdict.outcome == "repaired", verdict.detail
    assert "correct_mixed_results()" not in "".join(verdict.runs["ported"].sources)
