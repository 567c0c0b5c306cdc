"""`--verify` under an emulation of a TPU's rounding. `scripts/verify_rounding.py` runs many more cells."""

import tpu_rounding


def test_rounding_is_no_difference_and_a_fault_still_is(nb):
    tpu_rounding.prepare(nb)
    for seed in range(4):
        outcome, detail = tpu_rounding.outcome(nb, "MLP", seed)
        assert outcome == "matched", detail
    for fault in ("a scaled loss", "another rate"):
        assert tpu_rounding.outcome(nb, "MLP", 0, fault)[0] == "differed"
