import pytest

SETUP = """
import copy, torch, torch_xla
from torch import nn
torch.manual_seed(0)
class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).sigmoid()
twin = nn.Sequential(nn.Conv2d(1, 2, 1), LAYER(2), nn.Tanh())
images = torch.randn(3, 1, 2, 2)
twin(images)
net = copy.deepcopy(twin).to("xla")
"""
CELL = """
def saliency(model, pictures):
    pictures = pictures.clone().requires_grad_()
    model(pictures).square().sum().backward()
    return pictures.grad

"""
CHECK = """
torch.testing.assert_close(got, saliency(twin.eval(), images))
torch.testing.assert_close(net[1].weight.grad.cpu(), twin[1].weight.grad)
"""


@pytest.mark.parametrize("use", ["got = {}", "net, got = net, {}"])
@pytest.mark.parametrize("layer", ["nn.BatchNorm2d", "WithActivation"])
def test_gradients_through_frozen_statistics_are_the_cpus(nb, new_shell, layer, use):
    setup = SETUP.replace("LAYER", layer) + "net.eval()\n"
    cell = CELL + use.format('saliency(net, images.to("xla")).cpu()')
    assert "size of mean" in new_shell(portnb=False).attempt(setup + cell).error
    nb.run(setup)
    result = nb.port(cell)
    assert result.rules in (["frozen-batch-norm"], ["layer-differs"])
    nb.run(CHECK)
    new_shell(portnb=False).run(setup + result.source + CHECK)


def test_the_kernel_comes_before_the_forward_pass(nb, new_shell):
    setup = SETUP.replace("LAYER", "nn.BatchNorm2d") + "net.eval()\nforward = lambda x: net(x)\n"
    cell = 'x = images.to("xla").requires_grad_()\nout = forward(x).square().sum()\nout.backward()\ngot = x.grad.cpu()'
    nb.run(setup + CELL)
    result = nb.port(cell)
    assert "frozen-batch-norm" in result.rules
    nb.run(CHECK)
    new_shell(portnb=False).run(setup + CELL + result.source + CHECK)


def test_training_mode_is_left_alone(nb):
    nb.run(SETUP.replace("LAYER", "nn.BatchNorm2d"))
    assert nb.port(CELL + 'got = saliency(net, images.to("xla")).cpu()').rules == ["layer-differs"]
