import pytest

SETUP = """
import copy, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
batches = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(3)]
"""
TRAIN = """
device = torch.device("cuda")
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
stream, losses = iter(batches), []
for step in range(3):
    x, y = next(stream)
    with open("log.txt", "a") as log:
        log.write("row\\n")
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""
ITEMS = ("outputs", "loss", "gradients", "weights after a step")


def outcomes(result):
    return [check["outcome"] for check in result.report["checks"] if check["item"] in ITEMS]


def detail(result, item):
    return next(check["detail"] for check in result.report["checks"] if check["item"] == item)


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


def test_a_right_port_matches_and_the_state_is_as_without_verify(nb, new_shell):
    result = nb.port(TRAIN, "--verify")
    assert outcomes(result) == ["matched"] * 4, result.output
    assert "dropout" in result.output and "running variance" in result.output
    other = new_shell()
    other.run(SETUP)
    other.port(TRAIN)
    state = "losses, model[0].weight.sum().item(), torch.rand(1), torch.rand(1, device=device), open('log.txt').read()"
    assert nb.run(state).value == other.run(state).value


def test_a_step_in_a_method_is_compared(nb):
    nb.run("""
        class Trainer:
            def __init__(self, device):
                self.device, self.net = device, nn.Linear(4, 3).to(device)
                self.opt = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)
            def step(self, x, y):
                self.opt.zero_grad()
                loss = F.cross_entropy(self.net(x.to(self.device)), y.to(self.device))
                loss.backward()
                self.opt.step()
                return loss.item()
    """)
    result = nb.port(
        "trainer = Trainer(torch.device('cuda'))\nfor x, y in batches:\n    trainer.step(x, y)", "--verify"
    )
    assert outcomes(result) == ["matched"] * 4, result.output


def test_a_wrong_gradient_with_a_right_loss_differs(nb):
    result = nb.port(
        """
        import torch_xla
        device = torch_xla.device()
        class Leaky(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 1)
            backward = staticmethod(lambda context, grad: grad * (2 if grad.device.type == "xla" else 1))
        first, second = nn.Linear(4, 4).to(device), nn.Linear(4, 3).to(device)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(second(Leaky.apply(first(x.to(device)))), y.to(device)).backward()
            optimizer.step()
        """,
        "--verify",
    )
    assert outcomes(result) == ["matched", "matched", "differed", "differed"], result.output
    assert "first." in detail(result, "gradients") and "verify" in result.rules


def test_a_dead_optimizer_differs(nb):
    nb.run("model = nn.Linear(4, 3)\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)")
    result = nb.port(
        """
        import torch_xla
        model.to("xla")
        for x, y in batches:
            F.cross_entropy(model(x.to("xla")), y.to("xla")).backward()
            optimizer.step()
        """,
        "--verify --ignore optimizer-before-move,stale-optimizer",
    )
    assert outcomes(result)[3] == "differed" and "not-learning" in result.rules, result.output


def test_a_wrong_fix_differs_at_its_module(nb):
    nb.run("""
        from portnb.rules import Editor, registry
        def swap(evidence):
            for call in evidence.program.methods("tanh"):
                edit = Editor(evidence)
                edit.rename_method(call, "sigmoid")
                yield evidence.finding(call, "Wrong", "On purpose.", edit.fix("Swap it."))
        trigger = registry.Trigger("wrong", "source", swap, "torch")
        registry.all_rules()["wrong"] = registry.Rule("wrong", "tests", "Wrong on purpose.", (trigger,))
        registry.stages.cache_clear()
    """)
    nb.run("""
        class Squash(nn.Module):
            def forward(self, x):
                return x.tanh()
        net = nn.Sequential(nn.Linear(4, 4), Squash(), nn.Linear(4, 3))
    """)
    result = nb.port("import torch_xla\nnet.to('xla')\nscores = net(batches[0][0].to('xla'))", "--verify")
    assert outcomes(result) == ["differed", "not checked", "not checked", "not checked"], result.output
    assert "`net.1`" in detail(result, "outputs")


def test_an_original_that_fails_on_the_cpu_is_replaced_by_the_ported_code_there(nb):
    cell = TRAIN.replace(
        "    optimizer.zero_grad()",
        "    optimizer.zero_grad()\n    x = x.cuda().type(torch.cuda.FloatTensor)",
    )
    result = nb.port(cell, "--verify")
    assert outcomes(result) == ["matched"] * 4 and "compared with the ported code" in result.output


def test_a_step_that_writes_a_file_does_not_write_it_again(nb):
    result = nb.port(
        """
        model = nn.Linear(4, 3).to("cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def logged(x):
            open("log.txt", "a").write("row")
            return model(x.to("cuda"))
        for x, y in batches:
            logged(x).sum().backward()
            optimizer.step()
        """,
        "--verify",
    )
    assert outcomes(result) == ["matched"] * 4, result.output
    nb.run("assert open('log.txt').read() == 'row' * 3")


EVERYDAY = {
    "dropout after a recurrent layer and in attention": """
        rnn, head = nn.GRU(2, 4, batch_first=True).cuda(), nn.Linear(4, 3).cuda()
        optimizer = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=0.1)
        for x, y in batches[:1]:
            hidden = F.dropout(rnn(x.cuda().view(16, 2, 2))[0], 0.5)
            hidden = F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.5)
            F.cross_entropy(head(hidden[:, -1]), y.cuda()).backward()
            optimizer.step()
    """,
    "a warm-up from zero": """
        model = nn.Linear(4, 3).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 5)
        for x, y in batches[:2]:
            F.cross_entropy(model(x.cuda()), y.cuda()).backward()
            optimizer.step()
        schedule.step()
    """,
    "a closure": """
        model = nn.Linear(4, 3).cuda()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.cuda()), y.cuda())
            loss.backward()
            return loss
        for x, y in batches[:1]:
            optimizer.step(closure)
    """,
    "branches that touch the outside": """
        model = nn.Linear(4, 3).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, (x, y) in enumerate(batches[:2]):
            logits = model(x.cuda())
            if not torch.is_tensor(logits):
                logits = logits.fetch()
            F.cross_entropy(logits, y.cuda()).backward()
            if step % 2:
                optimizer.step()
                open("steps.txt", "x").close()
    """,
    "two biases with one gradient": """
        rnn = nn.RNN(2, 3, nonlinearity="relu", batch_first=True).cuda()
        optimizer = torch.optim.RMSprop(rnn.parameters(), lr=0.001)
        for x, y in batches[:2]:
            loss = F.cross_entropy(rnn(x.cuda().view(16, 2, 2))[0][:, -1], y.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """,
    "a GAN": """
        maker = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh()).cuda()
        judge = nn.Linear(4, 1).cuda()
        for_maker, for_judge = torch.optim.Adam(maker.parameters()), torch.optim.Adam(judge.parameters())
        for x, _ in batches[:2]:
            fake = maker(torch.randn(16, 2, device="cuda"))
            for_judge.zero_grad()
            (F.softplus(-judge(x.cuda())) + F.softplus(judge(fake.detach()))).mean().backward()
            for_judge.step()
            for_maker.zero_grad()
            F.softplus(-judge(fake)).mean().backward()
            for_maker.step()
    """,
    "mixed precision": """
        model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3)).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda")
        for x, y in batches[:2]:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.cross_entropy(model(x.cuda()), y.cuda())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
}


@pytest.mark.parametrize("cell", EVERYDAY.values(), ids=EVERYDAY)
def test_an_everyday_step_matches(nb, cell):
    result = nb.port(cell, "--verify")
    assert outcomes(result) == ["matched"] * 4, result.report["checks"]


def test_what_a_hook_collects_is_as_it_was(nb):
    nb.run("seen = []\ndef keep(layer, inputs, output):\n    seen.append(output.shape)")
    nb.port(TRAIN.replace("stream, losses", "model.register_forward_hook(keep)\nstream, losses"), "--verify")
    nb.run("assert len(seen) == 3, seen")


def test_a_branch_that_is_taken_and_reads_a_stream_gets_the_real_item(nb):
    result = nb.port(
        """
        model, stream = nn.Linear(4, 3).cuda(), iter(range(9))
        for x, y in batches[:1]:
            logits = model(x.cuda())
            if len(x):
                logits = logits + next(stream)
            F.cross_entropy(logits, y.cuda()).backward()
        """,
        "--verify",
    )
    assert outcomes(result)[:3] == ["matched"] * 3 and "`next(range_iterator)`" in result.output
    nb.run("assert next(stream) == 1")


def test_gradients_left_by_an_earlier_cell_are_not_called_matched(nb):
    nb.run("import torch_xla\nmodel, x = nn.Linear(4, 3).to('xla'), batches[0][0]")
    nb.run("model.weight.grad = model.weight.detach() * 2")
    result = nb.port("out = model(x.to('xla'))", "--verify")
    assert outcomes(result) == ["matched", *["not checked"] * 3]


@pytest.mark.parametrize("options", ["", "--verify"])
def test_a_copy_of_the_best_weights_survives_portnbs_own_copies(nb, options):
    nb.run("""
        import torch_xla
        model = nn.Linear(4, 3).to("xla")
        first, best = model.weight.detach().cpu(), copy.deepcopy(model.state_dict())
    """)
    nb.port(
        """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in batches:
            assert best
            F.cross_entropy(model(x.to("xla")), y.to("xla")).backward()
            optimizer.step()
            torch_xla.sync()
        """,
        options,
    )
    nb.run("assert best['weight'].cpu().equal(first)")
