import pytest
from real_kernels import Kernel


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("k"))
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    """A real ipykernel with an empty namespace and history, and portnb freshly loaded."""
    shared_kernel.run("%unload_ext portnb\nget_ipython().reset(new_session=False)")
    shared_kernel.run("__import__('portnb.magics').magics.histories.clear()")
    shared_kernel.run("history = get_ipython().history_manager")
    shared_kernel.run("del history.input_hist_raw[1:], history.input_hist_parsed[1:], history")
    shared_kernel.run("%load_ext portnb")
    return shared_kernel
