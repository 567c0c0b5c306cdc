"""Text that looks like a key or a password."""

from __future__ import annotations

import re

_SECRET = re.compile(
    r"""\b(?P<known>hf_\w{20,} | sk-[\w-]{20,} | gh[pousr]_\w{20,} | github_pat_\w{20,} | A[KS]IA[A-Z0-9]{16}
          | AIza[\w-]{30,} | xox[abprs]-[\w-]{10,})
      | (?i:(?<!_)token|(?:hf|hub|auth|access|api|github)_token|secret\w*|passw(?:or)?d|(?:api|access|\b)_?key)
        ["'\]]*\s*[=:]\s*["'](?P<named>(?=[^"'\s]*\d)[^"'\s]{8,})["']
      | (?:%env\s+\w*(?:KEY|TOKEN|SECRET|PASSWORD)[=\s]\s*|--(?:token|password|api-key)[=\s])(?P<given>[\w-]{8,})
      | ://[^\s/:@]+:(?P<in_url>[^\s/@]+)@
      | -----BEGIN[ A-Z]*PRIVATE\ KEY-----(?P<block>[^-]+)""",
    re.VERBOSE,
)


def holds_one(text: str) -> bool:
    return _SECRET.search(text) is not None


def masked(text: str) -> str:
    return _SECRET.sub(lambda match: match[0].replace(match[match.lastgroup or 0], "…"), text)
