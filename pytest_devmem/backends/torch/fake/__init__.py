"""The dry run for a build of PyTorch that cannot use the simulated card, such as the CPU-only one.

A "cuda" tensor is a fake one, with a shape and no data. To PyTorch's C++ it is a CPU tensor, since
such a build has no autograd queue for CUDA. It therefore takes the CPU's route through each op,
and its figures are only estimates.
"""

from pytest_devmem.backends.torch.fake import calls, devices, routes
from pytest_devmem.measure.runtime import SimulatedCards


def simulate(cards: SimulatedCards) -> None:
    """Serves "cuda" with fakes on this thread, for the life of the process."""
    redirect = calls.Redirect(cards.number)
    devices.stand_in(redirect)
    routes.follow_cuda()
    redirect.install()
