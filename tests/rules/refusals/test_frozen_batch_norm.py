SETUP = """
import copy, torch, torch_xla
from torch import nn
torch.manual_seed(0)
twin = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Tanh())
images = torch.randn(3, 1, 2, 2)
twin(images)
net = copy.deepcopy(twin).to("xla")
"""
CELL = """
def saliency(model, pictures):
    pictures = pictures.clone().requires_grad_()
    model(pictures).square().sum().backward()
    return pictures.grad

net.eval()
got = saliency(net, images.to("xla")).cpu()
"""
CHECK = """
torch.testing.assert_close(got, saliency(twin.eval(), images))
torch.testing.assert_close(net[1].weight.grad.cpu(), twin[1].weight.grad)
"""


def test_gradients_through_frozen_statistics_are_the_cpus(nb, new_shell):
    assert "size of mean" in new_shell(portnb=False).attempt(SETUP + CELL).error
    nb.run(SETUP)
    result = nb.port(CELL)
    assert result.rules == ["layer-differs", "frozen-batch-norm"]
    nb.run(CHECK)
    new_shell(portnb=False).run(SETUP + result.source + CHECK)


def test_training_mode_is_left_alone(nb):
    nb.run(SETUP)
    assert nb.port(CELL.replace("net.eval()", "net.train()")).rules == ["layer-differs"]


def test_a_model_that_the_failing_statement_assigns_again(nb):
    nb.run(SETUP)
    cell = CELL.replace(
        'got = saliency(net, images.to("xla")).cpu()', "net, got = net, saliency(net, images.to('xla')).cpu()"
    )
    assert nb.port(cell).rules == ["layer-differs", "frozen-batch-norm"]
    nb.run(CHECK)
