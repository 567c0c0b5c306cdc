import pytest

WORKER = """
    import torch, torch_xla, torch_xla.distributed.xla_multiprocessing as xmp
    FLAGS = {"cores": 8}
    def work(index):
        with open("seen.txt", "a") as file:
            print(index, torch.ones(2, device=torch_xla.device()).sum().item(), file=file)
"""
RAN_ONCE = "assert open('seen.txt').read() == '0 2.0\\n'"
LOADER = """
    import torch, torch_xla, torch_xla.distributed.parallel_loader as pl
    data = torch.utils.data.DataLoader(torch.arange(6.0), batch_size=2)
    def describe(loader):
        return len(loader.dataset), loader.batch_size
"""


@pytest.mark.parametrize(
    "call",
    [
        "xmp.spawn(work, nprocs=FLAGS['cores'])",
        "xmp.spawn(work, (), 2 * FLAGS['cores'], start_method='fork')",
        "torch_xla.launch(work)",
    ],
)
def test_the_workers_start(ported, call):
    assert set(ported(WORKER, call, check=RAN_ONCE).rules) == {"spawn-options"}


def test_one_process_stays(nb):
    nb.run(WORKER)
    assert nb.port("xmp.spawn(work, nprocs=1)").status == "clean"
    nb.run(RAN_ONCE)


def test_launch_after_the_device_is_an_offer(nb):
    nb.run(WORKER + "    torch_xla.device()")
    assert nb.port("torch_xla.launch(work)", fails=True).status == "offered"
    nb.port("torch_xla.launch(work)", "--fix all")
    nb.run(RAN_ONCE)


def test_a_function_gets_both_kinds_of_loader(ported):
    ported(
        LOADER,
        """
        device = torch_xla.device()
        found = describe(data), describe(pl.ParallelLoader(data, [device]).per_device_loader(device))
        """,
        check="assert found == ((6, 2), (6, 2))",
    )


def test_a_loader_that_is_wrapped_later_stays(nb):
    nb.run(LOADER)
    cell = "size = len(data.dataset)\ndata = pl.MpDeviceLoader(data, torch_xla.device())"
    assert nb.port(cell).status == "clean"
