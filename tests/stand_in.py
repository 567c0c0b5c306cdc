"""A rule for testing the engine: `broken(x)` fails, and `mended(x)` is its fix."""

RULE = """
from portnb.rules import Editor, registry
import ast

def rename(evidence):
    for call in evidence.program.nodes(ast.Call):
        if ast.unparse(call.func) == "broken":
            edit = Editor(evidence)
            edit.replace(call.func, "mended")
            fix = edit.fix("Mend it.", redo="redo" in evidence.message)
            yield evidence.finding(call, "Broken", "It is.", fix)

trigger = registry.Trigger("stand-in", "error", rename, "torch", "specific", (), pattern="is broken")
registry.all_rules()["stand-in"] = registry.Rule("stand-in", "tests", "A stand-in.", (trigger,))
registry.stages.cache_clear()
"""
