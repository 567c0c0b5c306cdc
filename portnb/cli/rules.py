"""`portnb rules`, and the docs' page of rules. Both are the rules' own docstrings.

To write that page: python -m portnb.cli.rules > docs/rules.md
"""

from __future__ import annotations

import argparse
import difflib
import itertools
import re
import shutil
import sys
import textwrap

from portnb.rules import registry
from portnb.rules.registry import Rule

_MOMENTS = {
    "source": "before the cell runs, and by `portnb check`",
    "reach": "while the cell runs",
    "leave": "while the cell runs",
    "move": "while the cell runs",
    "kernel": "while the cell runs",
    "error": "after an error",
    "loop": "by measuring a loop",
    "end": "when the cell ends",
    "stop": "when the cell ends",
}
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*(?:\n+(?= {4})|$))+", re.MULTILINE)
_INTRODUCTION = """\
# Rules

<!-- Made from the rules' docstrings by: python -m portnb.cli.rules > docs/rules.md -->

`portnb rules` prints this list, and `portnb rules NAME` prints one page. To leave a rule out, give
`--ignore NAME`, or put `# portnb: ignore` on a line."""


def run(given: argparse.Namespace) -> int:
    rules = registry.all_rules()
    if given.name is None:
        print(listing(shutil.get_terminal_size((110, 0)).columns))
    elif rule := rules.get(given.name.lower().replace("_", "-")):
        print("\n\n".join([f"{rule.name} ({rule.family})", rule.doc, *_particulars(rule)]))
    else:
        close = difflib.get_close_matches(given.name, rules)
        guess = f" Did you mean {' or '.join(close)}?" if close else ""
        print(f"portnb: no rule is named {given.name!r}.{guess} `portnb rules` lists them.", file=sys.stderr)
        return 2
    return 0


def _families() -> dict[str, list[Rule]]:
    rules = sorted(registry.all_rules().values(), key=lambda rule: (rule.family, rule.name))
    return {family: list(group) for family, group in itertools.groupby(rules, lambda rule: rule.family)}


def listing(width: int) -> str:
    margin = max(map(len, registry.all_rules())) + 4
    lines = []
    for family, rules in _families().items():
        lines.append(family)
        for rule in rules:
            indents = {"initial_indent": f"  {rule.name}".ljust(margin), "subsequent_indent": " " * margin}
            lines.append(textwrap.fill(rule.summary, max(width, margin + 30), **indents))  # type: ignore[arg-type]
        lines.append("")
    return "\n".join([*lines, "`portnb rules NAME` prints a rule's page."])


def _particulars(rule: Rule) -> list[str]:
    asked = {trigger.moment for trigger in rule.triggers}
    moments = dict.fromkeys(words for moment, words in _MOMENTS.items() if moment in asked)
    parts = [f"Found {'; '.join(moments)}."] if moments else []
    if rule.sources:
        parts.append("\n".join(["Sources:", *(f"- <{address}>" for address in rule.sources)]))
    return parts


def markdown() -> str:
    parts = [_INTRODUCTION]
    for family, rules in _families().items():
        rows = ["| rule | the fault |", "| --- | --- |"]
        rows += [f"| [{r.name}](#{r.name}) | {r.summary.replace('|', '&#124;')} |" for r in rules]
        parts += [f"## {family}", "\n".join(rows)]
    parts.append("## Manual pages")
    for rule in itertools.chain(*_families().values()):
        parts += [f"### {rule.name}", _INDENTED.sub(_fenced, rule.doc), *_particulars(rule)]
    return "\n\n".join(parts) + "\n"


def _fenced(block: re.Match[str]) -> str:
    code = re.sub(r"^ {4}", "", block[0], flags=re.MULTILINE)
    return f"```{'diff' if re.search(r'^[-+]', code, re.MULTILINE) else 'python'}\n{code}\n```"


if __name__ == "__main__":
    sys.stdout.buffer.write(markdown().encode())
