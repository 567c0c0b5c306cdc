"""A fixture for fixes that must hold in the kernel and in the exported notebook."""

import pytest

from portnb.engine import static
from portnb.model import Options
from portnb.rules import registry
from portnb.source.cell import Cell


@pytest.fixture
def ported(new_shell, tmp_path):
    """Runs one plain cell and ports the rest. The check must pass with and without portnb."""

    def port(setup, *cells, check):
        nb, plain = new_shell(), new_shell(portnb=False)
        nb.run(setup)
        results = [nb.port(cell) for cell in cells]
        sources = nb.cells()
        nb.run(check)
        for source in sources:
            plain.run(source)
        plain.run(check)
        again = static.check([Cell(source) for source in sources], Options(), tmp_path)
        families = {registry.all_rules()[finding.rule].family for finding in again.findings}
        assert families.isdisjoint({"versions", "refusals"}) and not again.notes, again
        return results[-1]

    return port
