"""Small pieces of HTML in which the user's text stays text."""

from __future__ import annotations

import html
import re
from functools import cache
from pathlib import Path

# Notebook front ends typeset `$...$` in any output that lacks these classes.
ROOT_CLASSES = "portnb tex2jax_ignore mathjax_ignore"

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_CODE = re.compile(r"`([^`]+)`")


def printable(text: str) -> str:
    """`text` without the characters that XML or UTF-8 cannot hold."""
    return _UNPRINTABLE.sub("\ufffd", text)


def escape(text: str) -> str:
    return html.escape(printable(text))


def prose(text: str) -> str:
    """A sentence whose `backticks` mark code."""
    return _CODE.sub(r"<code>\1</code>", escape(text)).replace("\n", "<br>")


def div(name: str, content: str) -> str:
    return f'<div class="pn-{name}">{content}</div>' if content else ""


def fold(summary: str, content: str, *, shown: bool = False) -> str:
    return f"<details{' open' if shown else ''}><summary>{summary}</summary>{content}</details>"


@cache
def style() -> str:
    css = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    css = re.sub(r"/\*.*?\*/", "", css, flags=re.DOTALL)
    return f"<style>{' '.join(css.split())}</style>"
