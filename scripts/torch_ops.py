"""Write portnb/facts/torch_ops.json: what each of torch's ops mutates, views and draws, by its schema and tags.

It is kept as data because `portnb check` imports no torch. Run this after moving to another torch.
"""

import json
from collections import defaultdict
from pathlib import Path

import torch

TARGET = Path(__file__).parent.parent / "portnb" / "facts" / "torch_ops.json"


def classify():
    kinds = defaultdict(set)
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        first = schema.arguments[0] if schema.arguments else None
        is_torchs = any(hasattr(owner, name) for owner in (torch, torch.Tensor, torch._C._nn))
        if namespace != "aten" or name.startswith("_") or not is_torchs:
            continue
        kinds["all"].add(name)
        if first and first.alias_info and str(first.type) == "Tensor":
            kinds["mutates" if first.alias_info.is_write else "views"].add(name)
        overload = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
        if torch.Tag.nondeterministic_seeded in overload.tags:
            kinds["draws"].add(name)
        if torch.Tag.maybe_aliasing_or_mutating in overload.tags:
            kinds["views"].add(name)
    kinds["all"] |= {name for name in dir(torch.Tensor) if not name.startswith("_")}
    kinds["mutates"] |= {name for name in kinds["all"] if name.endswith("_")}
    return {kind: " ".join(sorted(names)) for kind, names in sorted(kinds.items())}


if __name__ == "__main__":
    TARGET.write_text(json.dumps(classify(), indent=1) + "\n")
