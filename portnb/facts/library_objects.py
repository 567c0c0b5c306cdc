"""What kind of library object is this? Told by its classes, however the user has named or imported them."""

from __future__ import annotations

import ast
import re
from typing import Literal

from portnb.facts import placement
from portnb.facts.evidence import MISSING, Evidence
from portnb.source import flow, tree
from portnb.source.program import Program

Kind = Literal[
    "accelerator", "arguments", "collator", "diffusion", "encoder", "lightning", "model", "pipeline", "settings",
    "tokenizer", "trainer",
]  # fmt: skip
_KINDS: dict[Kind, str] = {  # of `package.Name`. The first that fits counts.
    "accelerator": r"accelerate\.Accelerator",
    "arguments": r"(transformers|sentence_transformers)\.\w*TrainingArguments|trl\.(?!Model)\w+Config",
    "trainer": r"(transformers|trl|sentence_transformers)\.\w*Trainer",
    "lightning": r"(lightning|pytorch_lightning|lightning_fabric)\.(Trainer|Fabric)",
    "collator": r"(transformers|trl)\.DataCollator\w*",
    "tokenizer": r"transformers\.\w*(Tokenizer\w*|Processor\w*|FeatureExtractor)",
    "settings": r"(transformers|peft|diffusers)\.\w*(Config|Scheduler\w*)|datasets\.\w+",
    "pipeline": r"transformers\.(pipeline|\w*Pipeline)",
    "diffusion": r"diffusers\.\w*Pipeline\w*",
    "encoder": r"sentence_transformers\.(SentenceTransformer|\w+Encoder)",
    "model": r"(transformers|peft|diffusers)\.(\w*Model\w*|\w+For[A-Z]\w+|Autoencoder\w*|get_peft_model)"
    r"|timm\.(create_model|[A-Z]\w+)",
}
_PACKAGES = r"transformers|accelerate|peft|trl|diffusers|timm|lightning"
_MANAGERS: tuple[Kind, ...] = ("accelerator", "arguments", "trainer", "lightning")


def are_used(program: Program) -> bool:
    """Whether any of these libraries is named at all. Most notebooks can skip the rest."""
    return program.mentions(_PACKAGES)


def _short(dotted: str) -> str:
    return f"{dotted.partition('.')[0]}.{dotted.rpartition('.')[2]}"


def _classes(kind: type) -> set[str]:
    return {_short(f"{base.__module__}.{base.__name__}") for base in kind.__mro__}


def _kind(classes: set[str]) -> Kind | None:
    return next((kind for kind, p in _KINDS.items() if any(re.fullmatch(p, c) for c in classes)), None)


def maker(call: ast.Call) -> ast.expr:
    """The class in `Class(...)` and in `Class.from_pretrained(...)`."""
    return tree.receiver(call) if tree.method_name(call).startswith("from_") else call.func


def lineage(evidence: Evidence, node: ast.expr, depth: int = 4) -> set[str]:
    """`package.Name` for a class or a function, and for each class that it derives from."""
    program, live = evidence.program, evidence.value(node)
    if isinstance(live, type):
        return _classes(live)
    own = [found for found in flow.definitions(program, node) if isinstance(found, ast.ClassDef)]
    if own and depth:
        return {name for found in own for base in found.bases for name in lineage(evidence, base, depth - 1)}
    return {_short(name)} if (name := program.qualified(node)) else set()


def made_by(evidence: Evidence, node: ast.AST) -> Kind | None:
    return _kind(lineage(evidence, maker(node))) if isinstance(node, ast.Call) else None


def constructions(evidence: Evidence, *kinds: Kind) -> list[ast.Call]:
    """The calls in reach that make an object of one of these kinds."""
    program = evidence.program
    if "constructions" not in program.cache:
        calls = program.nodes(ast.Call) if are_used(program) else []
        program.cache["constructions"] = {call: kind for call in calls if (kind := made_by(evidence, call))}
    return [call for call, kind in program.cache["constructions"].items() if kind in kinds]


def origins(program: Program, node: ast.expr) -> list[ast.expr]:
    """`flow.origins`, through moves and through the pasted functions that return what they are given."""
    found, seen, pending = [], set[ast.expr](), [node]
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        if tree.method_name(item) in ("to", "cuda", "cpu", "eval", "half"):
            pending.append(tree.receiver(item))
        elif (sources := flow.origins(program, item)) == [item]:
            found.append(item)
        else:
            pending += sources
    return found


def is_from(value: object, name: str) -> bool:
    """Whether a value's class is `package.Name`, or derives from it."""
    return name in _classes(type(value))


def of_value(value: object) -> Kind | None:
    return _kind(_classes(type(value)))


def of(evidence: Evidence, node: ast.expr) -> set[Kind]:
    """The kinds that an expression may hold, by its live value or else by what made it."""
    if (live := evidence.value(node)) is not MISSING:
        return set(filter(None, [of_value(live)]))
    return {kind for origin in origins(evidence.program, node) if (kind := made_by(evidence, origin))}


def reaches_xla(evidence: Evidence) -> bool:
    """Whether the code uses XLA, or leaves the device to a library that finds it."""
    managers = constructions(evidence, *_MANAGERS)
    on_cpu = any(
        (word.arg in ("cpu", "use_cpu") and evidence.known_value(word.value) is True)
        or (word.arg == "accelerator" and evidence.known_value(word.value) == "cpu")
        for call in managers
        for word in call.keywords
    )
    return (bool(managers) and not on_cpu) or placement.uses_xla(evidence)
