"""The failures themselves are in tests/cases/shapes."""

import pytest

PACKED = """
    from torch.nn.utils import rnn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)

        def forward(self, rows, lengths):
            packed = rnn.pack_padded_sequence(rows, lengths, batch_first=True, enforce_sorted=False)
            states, (last, _) = self.lstm(packed)
            RESULT

    torch.manual_seed(0)
    tagger = Tagger().to(device)
    for lengths in ([2, 1], [1, 2], [2, 2]):
        print(tagger(batches[0][0].view(2, 4, 4).to(device), lengths).sum().item())
"""


def test_a_packed_sequence_that_is_padded_again_becomes_a_mask(port):
    ported = port(PACKED.replace("RESULT", "return rnn.pad_packed_sequence(states, batch_first=True)[0]"))
    assert "unrolled-rnn" in ported.result.rules and ported.compiles == 1


def test_a_packed_sequence_whose_data_is_read_stays_packed(port):
    assert "unrolled-rnn" not in port(PACKED.replace("RESULT", "return states.data")).result.rules


def test_a_short_sequence_and_a_fixed_box_are_left_alone(xla):
    result = xla.port("""
        lstm, x = nn.LSTM(4, 2).to(device), torch.ones(3, 2, 4).to(device)
        for size in (2, 2):
            x[:size, :1] = 0
            out = lstm(x)[0]
            torch_xla.sync()
    """)
    assert result.findings == []


def test_a_random_box_that_is_erased(port):
    ported = port("""
        import random
        random.seed(0)
        for x, _ in batches:
            x, top = x.clone().to(device), random.randrange(7)
            x[top : top + 2, 1:] = 0
            total = x.sum()
            torch_xla.sync()
            print(total.item())
    """)
    assert ported.result.rules == ["random-box"] and ported.compiles == 1


def test_a_model_that_returns_its_last_position_generates_the_same_tokens(port):
    ported = port(
        """
        class LM(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)

            def forward(self, tokens):
                return self.head(self.embed(tokens).cumsum(1)[:, [-1], :])

        torch.manual_seed(0)
        model, tokens = LM().to(device), torch.tensor([[3, 1]]).to(device)
        for _ in range(8):
            best = model(tokens)[:, -1].argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, best], dim=1)
        print(tokens.tolist())
        """,
        "--fix all",
    )
    assert "growing-sequence" in ported.result.rules and ported.compiles <= 2


TWO_LAYERS = """
    from torch.nn.utils import rnn

    class Doubled(nn.RNN):
        def forward(self, rows, state=None):
            states, last = super().forward(rows, state)
            return states, 2 * last

    class Encoder(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, rows):
            _, last = self.layer(GIVEN)
            return last

    torch.manual_seed(0)
    rows, patched, other = torch.randn(24, 2, 1).to(device), nn.RNN(1, 1), Doubled(1, 1).to(device)
    patched.forward = lambda rows: Doubled.forward(other, rows)

    def show(layer, length):
        given = rows[:length].detach().requires_grad_()
        total = Encoder(layer).to(device)(given).sum()
        total.backward()
        print(total.item(), given.grad.sum().item())

    show(nn.RNN(1, 1), 24)
    show(Doubled(1, 1), 4)
    show(patched, 4)
"""


@pytest.mark.parametrize("given", ["rows", "rnn.pack_padded_sequence(rows, [3, 2])"])
def test_a_layer_with_its_own_forward_keeps_it_on_a_line_that_is_scanned(port, given):
    assert "unrolled-rnn" in port(TWO_LAYERS.replace("GIVEN", given)).result.rules
