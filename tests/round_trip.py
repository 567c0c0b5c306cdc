"""A fixture for fixes that must hold in the kernel and in the exported notebook."""

import pytest


@pytest.fixture
def ported(new_shell):
    """Runs one plain cell and ports the rest. The check must pass with and without portnb."""

    def port(setup, *cells, check, options=""):
        nb, plain, again = new_shell(), new_shell(portnb=False), new_shell()
        nb.run(setup)
        results = [nb.port(cell, options) for cell in cells]
        sources = nb.cells()
        nb.run(check)
        for source in sources:
            plain.run(source)
            assert again.port(source, options).source == source.strip("\n")
        plain.run(check)
        return results[-1]

    return port
