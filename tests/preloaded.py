"""What the server of `shells` imports once, so that no test pays for it."""

import importlib
from contextlib import suppress

for name in (
    "torch",
    "torch._dynamo",
    "torch_xla",
    "IPython.core.interactiveshell",
    "matplotlib.figure",
    "shells",
):
    with suppress(ImportError):
        importlib.import_module(name)
importlib.import_module("portnb.magics")
importlib.import_module("portnb.rules.registry").all_rules()
