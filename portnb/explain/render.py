"""An explanation as text and as HTML."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator

from portnb.explain.causes import Cause
from portnb.explain.lookup import Explanation
from portnb.views import markup

UNKNOWN = (
    "This message is unknown to portnb, so it has no cause to give. If it comes from a PyTorch cell, run "
    "that cell under `%%port_tpu`, which also sees the code and the live values."
)
_ADDRESS, _LINK = re.compile(r"https://\S+"), r'<a href="\g<0>" target="_blank" rel="noopener">\g<0></a>'
Block = tuple[str, str]  # a kind (message, heading, prose, code or source) and its text


def _blocks(explanation: Explanation) -> Iterator[Block]:
    if not explanation.known:
        yield "prose", UNKNOWN
    for match in explanation.matches:
        yield "message", match.message
        several = len(match.causes) > 1
        if several:
            yield "prose", f"This message has {len(match.causes)} known causes."
        for number, cause in enumerate(match.causes, 1):
            yield "heading", f"{number}. {cause.summary}" if several else cause.summary
            if several and cause.sign:
                yield "prose", f"How to tell: {cause.sign}"
            yield from _details(cause)
    if explanation.note:
        yield "prose", explanation.note


def _details(cause: Cause) -> Iterator[Block]:
    for paragraph in filter(str.strip, cause.details.strip("\n").split("\n\n")):
        if paragraph.startswith(("    ", "|", "- ")):
            yield "code", textwrap.dedent(paragraph)
        else:
            yield "prose", " ".join(paragraph.split())
    if cause.rule:
        yield "prose", f"In a cell, `%%port_tpu` looks for this with its rule `{cause.rule}`."
    for source in cause.sources:
        yield "source", source


def text(explanation: Explanation) -> str:
    def shown(kind: str, content: str) -> str:
        if kind == "code":
            return textwrap.indent(content, "    ")
        label = {"message": "Message: ", "source": "Source: "}.get(kind, "")
        return textwrap.fill(label + content, 100, break_long_words=False, break_on_hyphens=False)

    return markup.printable("\n\n".join(shown(*block) for block in _blocks(explanation)))


def html(explanation: Explanation) -> str:
    def shown(kind: str, content: str) -> str:
        escaped = markup.escape(content)
        if kind in ("code", "message"):
            return f'<pre style="white-space: pre-wrap; padding: 0.5em; background: #8882">{escaped}</pre>'
        if kind == "source":
            return f"<p>Source: {_ADDRESS.sub(_LINK, escaped)}</p>"
        sentence = markup.prose(content)
        return f"<p><b>{sentence}</b></p>" if kind == "heading" else f"<p>{sentence}</p>"

    body = "".join(shown(*block) for block in _blocks(explanation))
    return f'<div class="{markup.ROOT_CLASSES}">{markup.style()}{body}</div>'
