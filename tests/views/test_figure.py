import gc
import random
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import replace
from itertools import combinations

import matplotlib
import pytest
from views import samples
from views.samples import chain, labels

from portnb.model import Comparison, Graph, Node
from portnb.views import figure, images, nodes
from portnb.views.crop import crop_all
from portnb.views.layout import arrange


def drawn(comparison):
    return labels(figure.draw(comparison).svg)


def at_most(size):
    return lambda part, only_change: len(part.nodes) <= size


def test_two_graphs_before_and_one_after_with_a_legend():
    text = drawn(samples.attention())
    assert [label for label in text if label in ("BEFORE", "AFTER")] == ["BEFORE", "BEFORE", "AFTER"]
    assert {"aten::_native_multi_head_attention", "[8, 16, 64]", "cpu", "In [2], line 9"} <= set(text)
    assert {"failing", "removed", "added"} <= set(text)


@pytest.mark.parametrize(("mark", "sign"), [("failing", "!"), ("removed", "−"), ("added", "+")])
def test_a_mark_has_a_sign_as_well_as_a_colour(mark, sign):
    plain, marked = (drawn(Comparison((chain(3, marks),))) for marks in ({}, {1: mark}))
    assert marked.count(sign) == plain.count(sign) + 1


def test_a_large_graph_is_cropped_to_the_change_and_the_rest_counted():
    text = drawn(Comparison((chain(5000, {3000: "failing"}),)))
    shown = [label for label in text if label.startswith("op")]
    assert {"op2999", "op3000", "op3001"} <= set(shown)
    assert f"{5000 - len(shown):,} nodes hidden" in text


def test_a_side_without_marks_shows_the_same_region():
    before, after = crop_all([chain(500, {300: "failing"}), chain(500)], at_most(5))
    assert [n.id for n in before.nodes] == [n.id for n in after.nodes] == [298, 299, 300, 301, 302]


def test_among_many_marks_the_failure_and_the_end_of_the_step_come_first():
    step = samples.training_step(40, "xla:0", "added", sync=True)
    step = replace(step, nodes=tuple(replace(n, mark="failing") if n.id == 200 else n for n in step.nodes))
    [part] = crop_all([step], at_most(2))
    assert [node.id for node in part.nodes] == [200, step.nodes[-1].id]
    assert [edge.kind for edge in part.edges] == ["through hidden"]
    assert part.hidden == {"added": len(step.nodes) - 2}


def test_a_moved_model_shows_the_same_ops_on_both_devices():
    moved = samples.moved_model()
    before, after = crop_all([*moved.before, *moved.after], at_most(8))
    assert [node.op for node in after.nodes] == [*(node.op for node in before.nodes), "torch_xla.sync()"]


def test_a_derived_graph_says_so_and_an_empty_side_shows_its_note():
    assert "derived, not run" in drawn(Comparison((), (replace(chain(2), derived=True),)))
    text = drawn(Comparison((chain(2),), (), after_note="Nothing has run yet."))
    assert "Nothing has run yet." in text and "derived, not run" not in text


@pytest.mark.parametrize("name", ["<script>", "$x^$", "模型.权重", "a & \\b"])
def test_names_stay_text(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert drawn(Comparison((Graph(name, (Node(0, name, name),)),), (), after_note=name)).count(name) == 4


def test_the_users_style_is_neither_used_nor_changed():
    plain = figure.draw(samples.attention())
    with matplotlib.rc_context({"text.usetex": True, "path.sketch": (1, 100, 2), "font.style": "italic"}):
        settings, stream = matplotlib.rcParams.copy(), random.getstate()
        assert figure.draw(samples.attention()) == plain
        assert dict.__eq__(matplotlib.rcParams, settings) and random.getstate() == stream


def test_drawing_does_not_import_pyplot():
    code = (
        "import sys; from portnb.model import *; from portnb.views import figure;"
        "figure.draw(Comparison((Graph('g', (Node(0, 'op'),)),))); print('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_comparison_is_drawn_once_and_forgotten_with_it():
    graphs = Comparison((chain(2),))
    assert images.comparison(graphs) is images.comparison(graphs)
    key = id(graphs)
    del graphs
    gc.collect()
    assert key not in images._drawn


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_is_laid_out_downwards_without_overlaps(seed):
    """With lone nodes, separate parts, repeated inputs and inputs that the graph does not hold."""
    chance = random.Random(seed)
    graph = Graph(
        "random",
        tuple(
            Node(
                i * 7,
                "x" * chance.randint(1, 50),
                inputs=tuple(7 * chance.randint(-1, i - 1) for _ in range(chance.randint(0, 4))),
                kind=chance.choice(["op", "op", "op", "input", "boundary"]),
                mark=chance.choice(["", "", "", "added", "failing"]),
            )
            for i in range(chance.choice([1, 2, 9, 14, 60]))
        ),
    )
    [part] = crop_all([graph], at_most(14))
    assert len(part.nodes) + part.hidden.total() == len(graph.nodes)
    sizes = [nodes.size(node) for node in part.nodes]
    centres = arrange(sizes, part.edges).centres
    assert all(centres[edge.source][1] < centres[edge.target][1] for edge in part.edges)
    for a, b in combinations(range(len(sizes)), 2):
        assert any(abs(centres[a][d] - centres[b][d]) > (sizes[a][d] + sizes[b][d]) / 2 for d in (0, 1))


def test_both_sides_show_the_same_region():
    before, after = samples.chain(60, {30: "failing"}), samples.chain(60, {30: "added"})
    # The line under a marked node makes its side taller, so that fewer nodes fit there.
    before = replace(before, nodes=tuple(replace(n, where="In [1], line 2") for n in before.nodes))
    shown = Counter(drawn(Comparison((before,), (after,))))
    assert {number for label, number in shown.items() if label.startswith("op")} == {2}
