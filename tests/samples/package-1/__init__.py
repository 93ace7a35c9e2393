"""A network for ascend:910B4-1, written by nltsp.

    network = tuned_network.load()
    outputs = network(*inputs)  # or by name

It needs numpy, torch for the device, and what compiles its kernels: nothing of nltsp. Its layers
were checked against the original in torch on the cpu, max error 1.2e-07.
"""

from pathlib import Path

from ._nltsp.runtime.package.contents import PackageContents
from ._nltsp.runtime.package.network import PackagedNetwork

__all__ = ["load"]


def load(device=None, graphs=True):
    """The network, with its weights on this device, or else on torch's current one.

    With `graphs`, sizes that come again are captured as a graph, where the device can do that.
    """
    return PackagedNetwork(PackageContents.read(Path(__file__).parent), device, graphs)
