"""A unified diff as HTML, with the changed words picked out."""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from itertools import groupby

from portnb.views.markup import div, escape, fold

FOLD_OVER_LINES = 40
_LONGEST_COMPARED = 400  # characters of a line; comparing words takes quadratic time
_SHOWN_BODY = 4  # indented lines of pasted definitions that are shown as they are
_MOST_PAIRS = 100
_HEADER = re.compile(r"^--- (.*)\n\+\+\+ .*\n(?=@@)", re.MULTILINE)
_HUNK = re.compile(r"@@ -(\d+)\S* \+(\d+)")
_WHOLE_HUNK = re.compile(r"^@@ -(\d+)\S* \+(\d+).*\n(?:(?!@@|--- ).*\n)*", re.MULTILINE)
_DEFINITION = r'\+(?:def|class) .*\n(?:\+[ )].*\n){0,9}?\+    """.*\n(?:(?:\+\n)*\+ .*\n)+'
_PASTED = re.compile(rf"^(?:\+\n)*(?:{_DEFINITION}(?:\+\n)*)+", re.MULTILINE)
_WORD = re.compile(r"\w+|\s+|.")
# Inline, so that the colours outlive a front end that strips <style>.
_TINTS = {"+": "rgba(46,160,67,0.15)", "-": "rgba(248,81,73,0.14)"}


def abridged(diff: str) -> str:
    """The diff with one line in place of pasted definitions. The ported code has them."""

    def shortened(hunk: re.Match[str]) -> str:
        text, old, new = hunk[0], int(hunk[1]), int(hunk[2])
        for pasted in reversed([run for run in _PASTED.finditer(text) if run[0].count("\n+ ") > _SHOWN_BODY]):
            above = text[: pasted.end()].split("\n")[1:-1]
            after = [
                start + sum(line[:1] != sign for line in above) for start, sign in ((old, "+"), (new, "-"))
            ]
            rest = text[pasted.end() :]
            header = f"@@ -{after[0]} +{after[1]} @@\n" if rest else ""
            names = ", ".join(re.findall(r"^\+(?:def|class) (\w+)", pasted[0], re.MULTILINE))
            length = pasted[0].count("\n")
            text = f"{text[: pasted.start()]}+# ... {length} lines that define {names}\n{header}{rest}"
        return text

    return _WHOLE_HUNK.sub(shortened, diff)


def render(diff: str) -> str:
    """One block for each cell or file in `diff`. A long diff is folded."""
    diff = abridged(diff)
    parts = ["", *_HEADER.split(diff.replace("\r\n", "\n"))]
    blocks = "".join(
        div("code", div("unit", escape(name)) + f'<pre class="pn-diff">{_lines(body)}</pre>')
        for name, body in zip(parts[::2], parts[1::2], strict=True)
        if body.strip()
    )
    length = diff.count("\n")
    return fold(f"The diff ({length:,} lines)", blocks) if length > FOLD_OVER_LINES else blocks


def _lines(body: str) -> str:
    lines = [line for line in body.rstrip("\n").split("\n") if not line.startswith("\\")]
    contents = []
    for changed, group in groupby(lines, key=lambda line: line[:1] in _TINTS):
        run = list(group)
        contents += _changes(run) if changed else [escape(line[1:]) for line in run]
    rows: list[str] = []
    old = new = 1
    for line, content in zip(lines, contents, strict=True):
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            rows += [_row(" ", "", "⋯")] if rows else []
            continue
        sign = line[:1] or " "
        rows.append(_row(sign, str(old if sign == "-" else new), content))
        old += sign != "+"
        new += sign != "-"
    return "".join(rows)


def _row(sign: str, number: str, content: str) -> str:
    look = f'style="background-color:{_TINTS[sign]}"' if sign in _TINTS else 'class="pn-context"'
    return f'<span {look}><span class="pn-sign" data-line="{number}">{escape(sign)} </span>{content}\n</span>'


def _changes(lines: list[str]) -> list[str]:
    """A run of removed and added lines. Each removed line is compared with the added one most like it."""
    contents = [escape(line[1:]) for line in lines]
    short = [i for i, line in enumerate(lines) if len(line) <= _LONGEST_COMPARED]
    removed, added = ([i for i in short if lines[i][0] == sign] for sign in "-+")
    if len(removed) * len(added) <= _MOST_PAIRS:
        words = {i: _WORD.findall(lines[i][1:]) for i in short}
        for old in removed:
            matchers = {new: SequenceMatcher(None, words[old], words[new], autojunk=False) for new in added}
            best = max(matchers, key=lambda new: matchers[new].ratio(), default=None)
            if best is not None and matchers[best].ratio() >= 0.5:
                contents[old], contents[best] = _highlight(matchers[best], words[old], words[best])
                added.remove(best)
    return contents


def _highlight(matcher: SequenceMatcher[str], old: list[str], new: list[str]) -> tuple[str, str]:
    before = after = ""
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        gone, come = escape("".join(old[old_start:old_end])), escape("".join(new[new_start:new_end]))
        before += f'<span class="pn-gone">{gone}</span>' if gone and operation != "equal" else gone
        after += f'<span class="pn-come">{come}</span>' if come and operation != "equal" else come
    return before, after
