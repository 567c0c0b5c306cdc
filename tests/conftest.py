import pytest
from shells import HAS_XLA, Shell


def pytest_configure(config):
    config.addinivalue_line("markers", "no_device: the test also runs where torch-xla is not installed")


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_XLA and "new_shell" in item.fixturenames and not item.get_closest_marker("no_device"):
            item.add_marker(pytest.mark.skip(reason="needs torch-xla"))


@pytest.fixture
def new_shell(tmp_path):
    """Makes shells, each in a fresh process and a folder of its own."""
    shells = []

    def make(portnb=True):
        folder = tmp_path / f"shell{len(shells)}"
        folder.mkdir()
        shells.append(Shell(folder, portnb))
        return shells[-1]

    yield make
    for shell in shells:
        shell.close()


@pytest.fixture
def nb(new_shell):
    """A shell with portnb loaded."""
    return new_shell()


@pytest.fixture
def plain(new_shell):
    """A shell in which portnb cannot be imported: for the real failure, and for the ported code."""
    return new_shell(portnb=False)
