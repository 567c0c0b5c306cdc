import pytest
import torch
from recipes.agreement import assert_same, derivatives, no_fallback

from portnb.recipes import attention, einsum, elementwise, embeddings, lookups, masked, reductions

X = torch.tensor([-2.5, 0.0, 1.0, 7.0])


@pytest.mark.parametrize(
    ("recipe", "original"),
    [
        (elementwise.floor_divide_with_gradient, torch.floor_divide),
        (elementwise.heaviside_with_gradient, torch.heaviside),
    ],
)
@pytest.mark.parametrize("on_xla", [False, True])
def test_steps_have_a_gradient_of_zero(recipe, original, on_xla, request):
    device, other = request.getfixturevalue("xla") if on_xla else "cpu", torch.tensor(2.0)
    got = derivatives(lambda x: recipe(x, other.to(device)), [X.to(device)], 1)
    assert_same(got, [original(X, other), torch.zeros(4)])


def test_floor_division_takes_a_number_on_either_side():
    divide = elementwise.floor_divide_with_gradient
    assert_same([divide(X, 2), divide(9, X + 3)], [X // 2, 9 // (X + 3)])


@pytest.mark.parametrize(
    ("recipe", "original"),
    [
        (
            lambda a, b: einsum.einsum_by_matmul("bim,iom->bom", a, b),
            lambda a, b: torch.einsum("bim,iom->bom", a, b),
        ),
        (
            lambda a, b: einsum.einsum_by_matmul("bim,oim->bo", a, b),
            lambda a, b: torch.einsum("bim,oim->bo", a, b),
        ),
        (lambda a, b: elementwise.complex_abs_by_parts(a * b), lambda a, b: (a * b).abs()),
    ],
)
def test_complex_gradients_are_right_on_xla(recipe, original, xla):
    a, b = torch.randn(2, 2, 2, 3, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))
    a[0, 0] = 0
    assert_same(derivatives(recipe, [a.to(xla), b.to(xla)], 1), derivatives(original, [a, b], 1), 1e-4)


def test_attention_drops_weights_and_rescales_the_rest():
    torch.manual_seed(0)
    blank = torch.zeros(8, 2)
    weights = attention.attention_by_matmul(blank, blank, torch.eye(8), dropout_p=0.5)
    assert weights.unique().tolist() == [0, 0.25]


@pytest.mark.parametrize("values", [[-torch.inf, -torch.inf, 1, torch.inf, torch.inf], [torch.inf] * 3, []])
def test_reductions_of_infinite_and_empty_input(values):
    x = torch.tensor(values, requires_grad=True)
    got = [reductions.logcumsumexp_by_doubling(x, 0), reductions.median_by_sort(x)]
    assert_same(got, [x.logcumsumexp(0), x.median()])


def test_integers_are_reduced_on_xla(xla):
    x = torch.tensor([4, 1, 3, 3])
    got = [reductions.median_by_sort(x.to(xla)), reductions.nansum_by_where(x.to(xla))]
    assert_same(got, [x.median(), x.nansum()])


def test_nan_is_handled_on_xla(xla):
    x = torch.tensor([[1.0, torch.nan, 0], [3, 2, 2]])
    moved = x.to(xla)
    with no_fallback():
        got = [*reductions.median_by_sort(moved, 1), reductions.nansum_by_where(moved)]
        got += derivatives(lambda x: masked.mean_where(x, x > 0), [moved], 1)
    assert_same(got, [*x.median(1), x.nansum(), *derivatives(lambda x: x[x > 0].mean(), [x], 1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: einsum.einsum_by_matmul(X, [0]), "sublist"),
        (lambda: einsum.einsum_by_matmul("ij", X), "does not fit"),
        (lambda: elementwise.glu_by_halves(X[:3]), "even size"),
        (lambda: embeddings.embedding_bag_by_scatter(X, X, max_norm=1), "max_norm"),
        (lambda: lookups.bincount_by_scatter(X.long()), "negative"),
        (lambda: masked.zero_outside_mask(X, X.long()), "boolean mask"),
    ],
)
def test_arguments_that_cannot_be_matched_are_refused(call, message):
    with pytest.raises((NotImplementedError, ValueError, IndexError), match=message):
        call()


@pytest.mark.parametrize("mask", [X > 0, X > 9, X > -9])
def test_write_where(mask):
    def by_recipe(x):
        masked.write_where(y := x[:, None].repeat(1, 2), mask, y.sin().detach() * x[:, None])
        return y

    def by_torch(x):
        y = x[:, None].repeat(1, 2)
        y[mask] = (y.sin().detach() * x[:, None])[mask]
        return y

    assert_same(derivatives(by_recipe, [X], 1), derivatives(by_torch, [X], 1))
