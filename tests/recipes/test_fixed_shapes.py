"""Seeded property tests of the recipes that keep a graph's shape, against torch's own layers and indexing."""

import pytest

RECURRENT = """
import copy, random
import torch, torch_xla
from torch.nn.utils import rnn
from portnb.recipes.recurrent import Masked, scanned

device = torch_xla.device()

def outcome(layer, x, state, lengths, ported):
    x = x.to(device if ported else "cpu").detach().requires_grad_()
    state = [part.to(x.device).detach().requires_grad_() for part in state]
    hx = None if not state else tuple(state) if layer.mode == "LSTM" else state[0]
    pack, pad = (Masked, Masked.unpacked) if ported else (rnn.pack_padded_sequence, rnn.pad_packed_sequence)
    given = x if lengths is None else pack(x, lengths, layer.batch_first, enforce_sorted=False)
    out, final = scanned(layer, given, hx) if ported else layer(given, hx)
    out = out if lengths is None else pad(out, layer.batch_first, padding_value=7.0)[0]
    results = [out, *(final if layer.mode == "LSTM" else [final])]
    sum((r * torch.linspace(-1, 1, r.numel()).view(r.shape).to(r.device)).sum() for r in results).backward()
    torch_xla.sync()
    return [t.detach().cpu() for t in (*results, *(leaf.grad for leaf in (x, *state, *layer.parameters())))]

def check(seed, device=device):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    kind = [torch.nn.LSTM, torch.nn.modules.rnn.GRU, torch.nn.RNN][seed % 3]
    flags = {name: pick([False, True]) for name in ("bias", "batch_first", "bidirectional")}
    flags |= {"nonlinearity": pick(["tanh", "relu"])} if kind is torch.nn.RNN else {}
    layer, steps = kind(3, 4, num_layers=pick([1, 2]), **flags), pick([2, 13, 17])
    x = torch.randn((2, steps, 3) if layer.batch_first else (steps, 2, 3))
    shape = layer.num_layers * (1 + layer.bidirectional), 2, 4
    state = [torch.randn(shape) for _ in range(pick([0, 1 + (kind is torch.nn.LSTM)]))]
    lengths = pick([None, [pick(range(1, steps + 1)) for _ in range(2)]])
    ours = outcome(copy.deepcopy(layer).to(device), x, state, lengths, True)
    torch.testing.assert_close(ours, outcome(layer, x, state, lengths, False), atol=1e-4, rtol=1e-3)
"""


@pytest.mark.parametrize("seed", range(9))
def test_a_scanned_layer_is_torchs(nb, seed):
    nb.run(f"{RECURRENT}check({seed})")


def test_the_lengths_that_come_back_are_a_copy(nb):
    nb.run(RECURRENT)
    nb.run("""
        lengths = torch.tensor([3, 2])
        Masked(torch.ones(3, 2, 1, device=device), lengths).unpacked()[1].sub_(1)
        assert lengths.tolist() == [3, 2]
    """)


def test_dropout_lies_between_the_layers_and_only_in_training(nb):
    nb.run(RECURRENT)
    nb.run("""
        layer, x = torch.nn.LSTM(3, 4, 2, dropout=1.0), torch.randn(12, 2, 3)
        for training in (True, False):
            with torch.no_grad():
                wanted = layer.train(training)(x)
                got = scanned(copy.deepcopy(layer).to(device), x.to(device))
            torch.testing.assert_close(got, wanted, check_device=False, atol=1e-4, rtol=1e-3)
    """)


def test_a_pasted_box_is_torchs_assignment(nb):
    nb.run("""
        import random, torch, torch_xla
        from portnb.recipes.shapes import paste_box

        for seed in range(40):
            chance, got = random.Random(seed), []
            torch.manual_seed(seed)
            cuts = [slice(chance.randrange(-2, 6), chance.randrange(-2, 8)) for _ in range(2)]
            box, order, start = (slice(None), *cuts), torch.randperm(3), torch.randn(3, 5, 6, 2)
            source_box = chance.choice([None, box, (order, *cuts)])
            for device in ("cpu", torch_xla.device()):
                leaf = start.to(device).detach().requires_grad_()
                x = leaf * 2
                paste_box(x, box, 0.5 if source_box is None else leaf.flip(0), source_box)
                x.square().sum().backward()
                got.append((x.detach().cpu(), leaf.grad.cpu()))
            torch.testing.assert_close(*got)
    """)
