"""Builds a small training notebook from a seed, by putting fragments into the slots of a training loop.

README.md describes the slots and the markup of the fragments.
"""

import random
import re
import textwrap
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

FRAGMENTS = {
    f"{path.stem}.{name}": fragment
    for path in sorted(Path(__file__).with_name("fragments").glob("*.toml"))
    for name, fragment in tomllib.loads(path.read_text(encoding="utf-8")).items()
}
# A notebook takes each of these from one fragment at most.
DEFAULTS = {
    "loop": "for $i, ($x, $y) in enumerate($batches):",
    "move": "<?$x, $y = <:$x:>, <:$y:>|$x = <:$x:>\n$y = <:$y:>?>",
    "forward": "$out = $model($x)",
    "criterion": "$loss = <?F.mse_loss($out, $y)|($out - $y).pow(2).mean()|F.smooth_l1_loss($out, $y)?>",
    "backward": "$loss.backward()",
    "update": "$opt.step()",
    "zero": "<?$opt|$opt|$model?>.zero_grad()",
    "catch": "",
    "raises": "",
    "exclusive": "",
}
# Where the text of these slots may go.
FLOATING = {
    "anywhere": ("batch", "output", "loss", "grads", "step"),
    "reads": ("loss", "loss", "grads", "step"),
    "once": ("setup", "before"),
}
SHARED = {
    "model": ("model", "net", "regressor", "m", "student"),
    "Net": ("Net", "Model", "MLP", "Regressor"),
    "opt": ("opt", "optimizer", "optimiser", "solver", "o"),
    "x": ("x", "inputs", "xb", "features", "a"),
    "y": ("y", "targets", "yb", "labels", "b"),
    "out": ("out", "pred", "outputs", "y_hat", "z"),
    "loss": ("loss", "loss", "cost", "err", "objective"),
    "h": ("h", "hidden", "act"),
    "i": ("i", "step", "batch_idx", "it"),
    "epoch": ("epoch", "ep", "e"),
    "batches": ("batches", "data", "train_data", "pairs"),
    "val_x": ("val_x", "x_test", "held_out"),
    "val_y": ("val_y", "y_test", "truth"),
    "rng": ("rng", "gen", "source"),
    "device": ("device", "device", "dev", "DEVICE"),
    "use_cuda": ("use_cuda", "cuda", "USE_GPU", "train_on_gpu"),
    "fc1": ("fc1", "encoder", "body"),
    "fc2": ("fc2", "head", "readout"),
    "train": ("train", "fit", "run", "main"),
}
ALIASES = {
    "torch": (*[("import torch", "torch")] * 4, ("import torch as th", "th")),
    "nn": (("from torch import nn", "nn"), ("import torch.nn as nn", "nn"), ("", "torch.nn")),
    "F": (
        ("import torch.nn.functional as F", "F"),
        ("from torch.nn import functional as fn", "fn"),
        ("", "torch.nn.functional"),
    ),
    "optim": (("from torch import optim", "optim"), ("", "torch.optim")),
    "np": (("import numpy as np", "np"), ("import numpy as np", "np"), ("import numpy", "numpy")),
}
STANDARD_MODULES = re.compile(
    r"(?<![\w.$])(collections|contextlib|copy|csv|functools|itertools|json|math|random|sqlite3|sys|types|weakref)\."
)
# For each idiom: the lines that choose the device, and the ways to put the expression `{0}` on it.
IDIOMS = {
    "none": ("", ("{0}",)),
    "available": (
        '$device = <?torch.device("cuda" if torch.cuda.is_available() else "cpu")'
        '|"cuda:0" if torch.cuda.is_available() else "cpu"?>',
        ("{0}.to($device)",),
    ),
    "cuda": ("", ("{0}<!.cuda()|!>", "{0}<!.cuda()|!>", '{0}<!.to("cuda")|!>')),
    "flag": (
        "$use_cuda = torch.cuda.is_available()\n\ndef $place(value):\n"
        "    return value.cuda() if $use_cuda else value",
        ("$place({0})",),
    ),
    "xla": ('<!import torch_xla|!>\n$device = <!torch_xla.device()|"cpu"!>', ("{0}.to($device)",)),
}
OPTIMIZERS = (
    "SGD({}, lr=0.1)",
    "SGD({}, lr=0.1)",
    "SGD({}, lr=0.05, momentum=0.9)",
    "Adam({}, lr=0.05, eps=0.05)",  # a smaller eps would magnify the rounding of a gradient near zero
)
# Random numbers come from NumPy, since a port is free to draw torch's from the device's own stream.
DRAWS = (
    r"torch.tensor($rng.normal(size=(\1)), dtype=torch.float32)",
    r"torch.from_numpy($rng.normal(size=(\1))).float()",
    r"torch.from_numpy($rng.normal(size=(\1)).astype(np.float32))",
)
_NAME = re.compile(r"\$(\w+)")
_MACROS = ("first", "last", "late", "leave", "cpu", "count")
_TWIN = re.compile(r"<!(.*?)\|(.*?)!>", re.DOTALL)


@dataclass(frozen=True)
class Cell:
    source: str
    oracle: str  # the same meaning, in code that runs on the CPU
    ported: bool


@dataclass(frozen=True)
class Notebook:
    cells: tuple[Cell, ...]
    features: tuple[str, ...]  # the device idiom, the scope of the loop, and the fragments
    model: str  # the variable that holds the trained model
    ignored: tuple[str, ...]  # the variables that name the device
    raises: str  # the type of the error with which the notebook itself may end a cell

    def __str__(self) -> str:
        cells = [f"# %% {'port' if cell.ported else 'setup'}\n{cell.source}" for cell in self.cells]
        return "\n\n".join([f"# {' '.join(self.features)}", *cells]) + "\n"


def generate(seed: int, only: tuple[str, ...] | None = None) -> Notebook:
    """The notebook of this seed. With `only`, its other fragments are left out."""
    return _Builder(seed, only).notebook()


def _lines(*parts: str) -> str:
    return "\n".join(part for part in parts if part)


def _suite(header: str, *body: str) -> str:
    return _lines(header, textwrap.indent(_lines(*body), "    "))


def _select(rng: random.Random, idiom: str) -> list[str]:
    """A few fragments that fit together. A failure comes with side effects that it could repeat."""
    families = defaultdict(list)
    for name, fragment in FRAGMENTS.items():
        if idiom in fragment.get("idioms", IDIOMS):
            families[name.partition(".")[0]].append(name)
    wanted = rng.sample(sorted(families.keys() - {"failures"}), rng.randint(2, 4))
    if rng.random() < 0.5:
        wanted = ["failures", "effects", *wanted[1:]]
    chosen: list[str] = []
    for family in wanted:
        taken = {slot for name in chosen for slot in FRAGMENTS[name]} & DEFAULTS.keys()
        free = [name for name in families[family] if name not in chosen and taken.isdisjoint(FRAGMENTS[name])]
        chosen += rng.sample(free, min(1, len(free)))
    rng.shuffle(chosen)
    return chosen


class _Builder:
    def __init__(self, seed: int, only: tuple[str, ...] | None):
        self.rng = rng = random.Random(seed)
        self.seed = seed
        self.idiom = rng.choices(list(IDIOMS), weights=(6, 6, 3, 3, 1))[0]
        self.scope = rng.choice(("top", "top", "top", "function", "function", "method", "step"))
        self.epochs = rng.choice((1, 1, 2))
        self.names = {role: rng.choice(names) for role, names in SHARED.items()}
        self.aliases = {module: rng.choice(choices) for module, choices in ALIASES.items()}
        self.placement = rng.choice(IDIOMS[self.idiom][1])
        self.draw = rng.choice(DRAWS)
        self.fragments = [name for name in _select(rng, self.idiom) if only is None or name in only]
        self.slots: dict[str, list[str]] = defaultdict(list)
        for name in self.fragments:
            self._add(name)
        self.sequential = not self["init"] and not self["hidden"] and rng.random() < 0.4
        # The variables that the loop carries from one iteration to the next.
        targets = re.findall(r"^((?:\$\w+(?:, )?)+) = ", self["before"], re.MULTILINE)
        self.state = list(dict.fromkeys(_NAME.findall(" ".join(targets))))

    def _add(self, name: str) -> None:
        rng = random.Random(f"{self.seed} {name}")  # its own, so that `only` changes little else
        own: dict[str, str] = {}

        def rename(match: re.Match[str]) -> str:
            role = match[1]
            if role in SHARED or role in _MACROS:
                return match[0]
            if role not in own:
                spelling = role if rng.random() < 0.7 else f"{role[0]}{rng.randrange(10)}"
                while spelling in self.names.values():
                    spelling += "_"
                own[role] = f"{role}_{len(self.names)}"
                self.names[own[role]] = spelling
            return f"${own[role]}"

        for slot, text in FRAGMENTS[name].items():
            if slot != "idioms":
                text = _NAME.sub(rename, _choose(rng, text.strip("\n")))
                self.slots[rng.choice(FLOATING.get(slot, (slot,)))].append(text)

    def __getitem__(self, slot: str) -> str:
        return _lines(*self.slots.get(slot, [DEFAULTS.get(slot, "")]))

    def _expand(self, text: str, leave: str = "break") -> str:
        """Resolve all markup but the names and the twins."""
        macros = {
            "first": "$model[0]" if self.sequential else "$model.$fc1",
            "last": "$model[2]" if self.sequential else "$model.$fc2",
            "late": "$i == 2" if self.epochs == 1 else "$epoch == 1 and $i == 1",
            "leave": leave,
            "cpu": "" if self.idiom == "none" else ".cpu()",
            "count": "4" if self.epochs == 1 else "3",
        }
        text = _NAME.sub(lambda match: macros.get(match[1], match[0]), _choose(self.rng, text))
        text = re.sub(r"DRAW\((.*?)\)", self.draw, text)
        if "$device" in self.placement and self.rng.random() < 0.5:
            text = re.sub(r"<:(torch\.(?:zeros|ones)\([^()]*)\):>", r"\1, device=$device)", text)
        return re.sub(r"<:(.*?):>", lambda match: self.placement.format(match[1]), text)

    def _model_class(self) -> str:
        if self.sequential:
            return ""
        layers = "super().__init__()\nself.$fc1 = nn.Linear(3, 5)\nself.$fc2 = nn.Linear(5, 2)"
        hidden = "$h = <?torch.tanh|F.relu|torch.sigmoid?>(self.$fc1($x))"
        return _suite(
            "class $Net(nn.Module):",
            _suite("def __init__(self):", layers, self["init"]) + "\n",
            _suite("def forward(self, $x):", hidden, self["hidden"], "return self.$fc2($h)"),
        )

    def _construction(self) -> list[str]:
        layers = "nn.Sequential(nn.Linear(3, 5), nn.<?Tanh|ReLU?>(), nn.Linear(5, 2))"
        made = layers if self.sequential else "$Net()"
        optimizer = "$opt = optim." + self.rng.choice(OPTIMIZERS).format("$model.parameters()")
        move = {"none": "", "flag": "if $use_cuda:\n    $model.cuda()"}.get(
            self.idiom, "<?$model = |_ = ?><:$model:>"
        )
        order = self.rng.choice(("at once", "at once", "move first", "optimizer first"))
        if order == "at once":
            return [f"$model = <:{made}:>", self["built"], optimizer]
        rest = [move, optimizer] if order == "move first" else [optimizer, move]
        return [f"$model = {made}", self["built"], *rest]

    def _iteration(self) -> str:
        move = self["move"]
        if "move" not in self.slots and self.idiom in ("none", "flag"):
            move = "if $use_cuda:\n    $x, $y = $x.cuda(), $y.cuda()" if self.idiom == "flag" else ""
        parts = [move, self["batch"], self["forward"], self["output"], self["criterion"], self["loss"]]
        parts += [self["guard"], self["backward"], self["grads"], self["update"]]
        parts.insert(self.rng.choice((1, 7, 7, 10)), self["zero"])
        return _lines(*parts, "<!torch_xla.sync()|!>" if self.idiom == "xla" else "", self["step"])

    def _loop(self, iteration: str) -> str:
        loop = _lines(self["epoch_start"], _suite(self["loop"], iteration), self["epoch_end"])
        if self.epochs > 1:
            loop = _suite(f"for $epoch in range({self.epochs}):", loop)
        return _lines(self["before"], loop, self["after"])

    def _training(self) -> tuple[str, str]:
        """The definition that holds the training loop, if any, and the statements that run it."""
        iteration = self._iteration()
        state = ", ".join(f"${name}" for name in self.state)
        if self.scope == "step" and re.search(r"\b(break|continue|leave)\b", iteration):
            self.scope = "function"
        if self.scope == "top":
            return "", self._loop(iteration)
        if self.scope == "step":
            call = "$train($i, $x, $y)"
            definition = _suite(f"def {call}:", state and f"global {state}", iteration, "return $loss")
            return definition, self._loop(f"$latest = {call}")
        if self.scope == "function":
            leave = f"return {state}".strip()
            call = self.rng.choice(("$train()", "$train($model, $opt, $batches)"))
            definition = self._expand(_suite(f"def {call}:", self._loop(iteration), state and leave), leave)
            if "$opt" in call and self.rng.random() < 0.5:
                self.names |= {"inner_model": "module", "inner_opt": "updater"}
                definition = re.sub(r"\$(model|opt)\b", r"$inner_\1", definition)
            return definition, f"$result = {call}" if state else call
        attributes = "|".join(["model", "opt", *self.state])
        body = re.sub(rf"\$({attributes})\b", r"self.$\1", self._expand(self._loop(iteration), "return"))
        definition = _suite(
            "class Trainer:",
            "def __init__(self, $model, $opt):\n    self.$model = $model\n    self.$opt = $opt\n",
            _suite("def $train(self, $batches):", body),
        )
        return definition, "$trainer = Trainer($model, $opt)\n$trainer.$train($batches)"

    def _blocks(self) -> list[tuple[str, str]]:
        """(kind, text) in order. A "python" block touches no device, so it can be in a plain cell anywhere."""
        definition, training = self._training()
        if self["catch"]:
            handler = _suite(f"except {self['catch']} as stop:", 'print("log: stopped:", stop)')
            training = _lines(_suite("try:", training), handler)
        again = ""
        if self.scope in ("function", "method") and not self["raises"] and self.rng.random() < 0.2:
            again = _lines('print("log: second run")', training)
        if self.rng.random() < 0.1:
            training = _suite('if __name__ == "__main__":', training)
        data = _lines(
            f"torch.manual_seed({self.seed})\n$rng = np.random.default_rng({self.seed})",
            "$batches = [(DRAW(4, 3), DRAW(4, 2)) for _ in range($count)]",
            "$val_x = DRAW(4, 3)\n$val_y = DRAW(4, 2)",
            self["data"],
        )
        blocks = [("setup", IDIOMS[self.idiom][0]), ("setup", data)]
        blocks += [("python", text) for text in (*self.slots["define"], self._model_class())]
        blocks += [("setup", text) for text in (*self._construction(), *self.slots["setup"])]
        blocks += [("python", definition), ("training", training), ("later", again)]
        blocks += [("later", text) for text in self.slots["later"]]
        blocks += [("python", text) for text in self.slots["plain"]]
        blocks = [(kind, self._expand(text)) for kind, text in blocks if text]
        used = " ".join(text for _, text in blocks)
        imports = [f"import {name}" for name in sorted(set(STANDARD_MODULES.findall(used)))]
        return [("python", _lines(*imports, *(line for line, _ in self.aliases.values()))), *blocks]

    def _spell(self, text: str, side: int) -> str:
        text = _TWIN.sub(lambda match: match[side], text)
        for module, (_, alias) in reversed(self.aliases.items()):
            text = re.sub(rf"(?<![\w.$])(?<!import )(?<!from ){module}\.", f"{alias}.", text)
        text = _NAME.sub(lambda match: self.names.get(match[1], match[1]), text)
        return re.sub(r"\n +$", "", text, flags=re.MULTILINE).strip("\n")

    def notebook(self) -> Notebook:
        rng = self.rng
        groups: list[list[tuple[str, str]]] = []
        for block in self._blocks():
            if not groups or groups[-1][-1][0] == "training" or rng.random() < 0.4:
                groups.append([])
            groups[-1].append(block)
        cells, started, eagerness = [], False, rng.choice((0, 0.3, 1))
        for group in groups:
            needed = any(kind == "training" or (kind != "python" and "<!" in text) for kind, text in group)
            ported = needed or rng.random() < eagerness or (started and {k for k, _ in group} != {"python"})
            started |= ported
            text = "\n\n".join(text for _, text in group)
            cells.append(Cell(self._spell(text, 1), self._spell(text, 2), ported))
        ignored = self.names["device"], self.names["use_cuda"]
        features = self.idiom, self.scope, *self.fragments
        return Notebook(tuple(cells), features, self.names["model"], ignored, self["raises"])


def _choose(rng: random.Random, text: str) -> str:
    """Replace each `<?a|b?>` with one of its alternatives. A bar inside a twin does not divide them."""

    def pick(match: re.Match[str]) -> str:
        return rng.choice(re.split(r"\|(?![^<!]*!>)", match[1]))

    return re.sub(r"<\?(.*?)\?>", pick, text, flags=re.DOTALL)
