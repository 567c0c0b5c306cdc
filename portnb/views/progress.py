"""The line that a cell shows while it runs."""

from __future__ import annotations

from portnb.views.markup import ROOT_CLASSES, prose
from portnb.views.wording import count

_WRITES = "Do not edit this cell until it ends: `--write` will replace its text."

# JupyterLab and Notebook 7 run a trusted output's script. It turns typing away while the cell is busy and shows
# the line, so that no cell stays locked after a crash or in a saved file.
_GUARD = (
    "<script>window.portnbGuard ??= ['keydown','beforeinput','paste','cut','drop'].map(kind =>"
    "document.addEventListener(kind, event => {"
    "const cell = event.target.closest?.('.jp-InputArea-editor')?.closest('.jp-Cell');"
    "const busy = cell?.querySelector('.jp-InputPrompt')?.textContent.includes('*');"
    "const edits = kind !== 'keydown' || !/^(Arrow|Page|Home|End|Escape)/.test(event.key);"
    "if (busy && edits && cell.querySelector('.pn-writing')) {event.preventDefault(); event.stopPropagation()}"
    "}, true))</script>"
)


def sentence(fixes: int, steps: int, compiling: bool, seconds: float) -> str:
    """`steps` have ended, and a graph may be compiling for the next."""
    doing = (
        f"compiling step {steps + 1:,}"
        if compiling
        else f"running step {steps + 1:,}"
        if steps
        else "running"
    )
    minutes, rest = divmod(int(seconds), 60)
    elapsed = f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return ", ".join(
        [*([f"{count(fixes, 'fix', 'fixes')} applied"] if fixes else []), doing, f"{elapsed} so far."]
    )


def bundle(line: str, writes: bool) -> dict[str, str]:
    line = f"{line} {_WRITES}" if writes else line
    classes = ROOT_CLASSES + " pn-writing" * writes
    markup = f'<div class="{classes}" style="opacity:0.75"><b>portnb</b>: {prose(line)}</div>'
    return {"text/plain": f"portnb: {line}", "text/html": markup + _GUARD * writes}
