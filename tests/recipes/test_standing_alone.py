import pytest
from recipes.agreement import assert_same, derivatives
from recipes.formulas import CASES

from portnb.source.pasting import recipe_code


@pytest.mark.parametrize(
    "case", {case.recipe: case for case in CASES}.values(), ids=lambda c: c.recipe.__name__
)
def test_the_pasted_text_works_in_an_empty_namespace(case):
    module, name, namespace = case.recipe.__module__.rpartition(".")[2], case.recipe.__name__, {}
    exec("\n".join(recipe_code(f"{module}.{name}")), namespace)
    got, wanted = (derivatives(case.bound(op), case.tensors(0), 1) for op in (namespace[name], case.original))
    assert_same(got, wanted)
