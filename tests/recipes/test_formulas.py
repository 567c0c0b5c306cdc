import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recipes.agreement import assert_same, derivatives, no_fallback
from recipes.formulas import CASES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def name(case):
    return case.recipe.__name__


@pytest.mark.parametrize("case", CASES, ids=name)
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**31))
def test_values_and_gradients_equal_torchs(case, seed):
    for kind in ["random", *case.inputs.split()]:
        tensors, order = case.tensors(seed, kind), int(kind not in ("nan", "empty"))
        got, wanted = (derivatives(case.bound(op), tensors, order) for op in (case.recipe, case.original))
        assert_same(got, wanted)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_second_derivatives_equal_torchs_or_finite_differences(case):
    tensors = [x.requires_grad_() for x in case.tensors(0)]
    recipe, original = case.bound(case.recipe), case.bound(case.original)
    try:
        wanted = derivatives(original, tensors, 2)
    except (RuntimeError, NotImplementedError):
        assert torch.autograd.gradgradcheck(recipe, tensors, fast_mode=True)
    else:
        assert_same(derivatives(recipe, tensors, 2), wanted)


@pytest.mark.parametrize("case", [case for case in CASES if case.xla], ids=name)
def test_xla_agrees_to_second_order_with_no_fallback(case, xla):
    tensors = case.tensors(1, "ties" if "ties" in case.inputs else "random", torch.float32)
    recipe = case.bound(case.recipe)
    with no_fallback():
        got = derivatives(recipe, [x.to(xla) for x in tensors], 2)
    assert_same(got, derivatives(recipe, tensors, 2), 1e-3)
