"""Point every badge and install cell at a GitHub repository: python scripts/set_repository.py OWNER/NAME"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RECORD = ROOT / "scripts" / "repository.txt"  # the address now in use
FILES = ("README.md", "setup.cfg", "docs/*.md", "notebooks/*.ipynb")


def address(text: str) -> str:
    name = text.removeprefix("https://").removeprefix("github.com/").removesuffix("/").removesuffix(".git")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*/\w[\w.-]*", name, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a GitHub repository, such as someone/portnb")
    return name


def rewrite(new: str) -> list[Path]:
    """Returns the files that changed. Links to other repositories stay as they are."""
    old = RECORD.read_text(encoding="utf-8").strip()
    link = re.compile(rf"(github\.com/|/github/|/v2/gh/){re.escape(old)}(?![\w-])")
    changed = []
    for path in sorted(path for pattern in FILES for path in ROOT.glob(pattern)):
        before = path.read_bytes().decode()
        if (after := link.sub(rf"\g<1>{new}", before)) != before:
            path.write_bytes(after.encode())
            changed.append(path)
    RECORD.write_text(f"{new}\n", encoding="utf-8")
    return changed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=address, metavar="OWNER/NAME")
    for rewritten in rewrite(parser.parse_args().repository):
        print(f"rewrote {rewritten.relative_to(ROOT)}")
