"""Sorts a shell command: it downloads, it is skipped, or it runs with no network."""

from __future__ import annotations

import itertools
import re
import shlex
from pathlib import PurePath

_DOWNLOADS = re.compile(
    r"wget(?!.* (--(post|method|body|config|execute)|-e))"
    r"|curl(?!.* (-[a-zA-Z#]*[dFTXKQ]|--(data|form|upload|json|request|config|quote|mail|expand)))"
    r"|(python[\d.]* -m |uv )?pip[\d.]*( -\S+)* (install|download)\b"
    r"|git (clone|fetch|pull|submodule|lfs (pull|fetch))\b"
    r"|(apt|apt-get|conda|mamba|micromamba)( -\S+)* (install|update)\b"
    r"|gdown\b|kaggle \w+ download\b|(hf|huggingface-cli) download\b"
    r"|(gsutil( -\w)*|gcloud storage|aws s3) cp( -\S+)*( (gs|s3)://\S+)+ [^\s:]+$"
)
_LOCAL = re.compile(
    r"(cd|mkdir|unzip|tar|gunzip|gzip|mv|cp|rm|ln|ls|echo|cat|grep|head|tail|tee|chmod|test|\[|true)( |$)"
)
_SKIPPED = {
    "it may upload": r"(curl|wget|scp|sftp|ssh|rclone|gsutil|gcloud|aws|az|kaggle|hf|huggingface-cli|wandb|twine)"
    r"( |$)|rsync .*:|(git|docker|dvc) (.* )?push\b",
    "it acts on other processes": r"(kill|pkill|killall|reboot|shutdown|systemctl|service|u?mount)( |$)",
    "the loops of another process cannot be cut": r"python[\d.]*( -\w)* \S+\.py\b|torchrun |accelerate launch ",
}
_PREFIX = re.compile(r"\w+=.*|sudo|time|nohup|if|then|else|fi|do|done|!")


def _parts(command: str) -> list[str]:
    """The simple commands in a line, each from its program's bare name on."""
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=True, punctuation_chars=";&|()")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:
        return [command]
    groups = (group for ends, group in itertools.groupby(words, lambda w: not w.strip(";&|()")) if not ends)
    simple = (list(itertools.dropwhile(_PREFIX.fullmatch, group)) for group in groups)
    return [" ".join([PurePath(part[0]).name, *part[1:]]) for part in simple if part]


def _without_redirections(command: str) -> str:
    return re.sub(r"\s(\d|&)?>>?\s*(&\d|/dev/null)", "", command)


def only_downloads(command: str) -> bool:
    parts = _parts(_without_redirections(command))
    hides_more = "`" in command or "$(" in command or "/dev/tcp" in command
    known = all(_DOWNLOADS.match(part) or _LOCAL.match(part) for part in parts)
    return known and not hides_more and any(map(_DOWNLOADS.match, parts))


def reason_to_skip(command: str) -> str:
    if only_downloads(command):
        return ""
    parts = _parts(_without_redirections(command))
    return next((why for why, kind in _SKIPPED.items() if any(re.match(kind, part) for part in parts)), "")
