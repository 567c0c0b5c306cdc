"""A Jupyter kernel that is contained before it runs anything: `python -m portnb.rehearsal.kernel PLAN -f FILE`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from portnb.rehearsal import filesystem, plan

UNCONTAINED = "A rehearsal cannot be contained on this machine"


def _caches() -> set[Path]:
    places = (os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"))
    return {path for path in (Path.home() / ".cache", *map(Path, filter(None, places))) if path.is_dir()}


def main() -> None:
    given: plan.Plan = plan.load(Path(sys.argv.pop(1)))
    connection = json.loads(Path(sys.argv[sys.argv.index("-f") + 1]).read_text())
    scratch = given.folder.with_suffix(".files")
    caches = {path: given.folder.parent / f"cache-{index}" for index, path in enumerate(sorted(_caches()))}

    def refuse(reason: str) -> NoReturn:
        stage.refuse(reason)

    try:
        if connection["transport"] != "ipc":
            raise OSError("the kernel needs a Unix socket, in a temporary folder with a short path")
        scratch.mkdir()
        filesystem.contain(scratch, caches, [given.folder, Path(connection["ip"]).parent])
        from portnb.rehearsal import network

        network.contain(refuse)
    except OSError as error:
        plan.save(given.folder / "uncontained", f"{UNCONTAINED} ({error}), so nothing was run.")
        sys.exit(1)
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", CUDA_VISIBLE_DEVICES="")

    from ipykernel.kernelapp import IPKernelApp

    from portnb.rehearsal.stage import Stage

    application = IPKernelApp.instance()
    application.initialize(sys.argv[1:])
    stage = Stage(application.shell, given)
    application.start()


if __name__ == "__main__":
    main()
