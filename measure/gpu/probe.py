"""The worker that finds a machine's GPUs. Bundles carry this module, so it keeps to Python 3.10."""

from measure.gpu.driver import chip_of, torch_with_gpus
from nltsp.outcome import Source


class Probe:
    def devices(self, kind: str) -> tuple[list[str], str, str, int]:
        """The name of each GPU, the source of its times, and the first one's chip and cores."""
        cuda = torch_with_gpus(kind).cuda
        found = [cuda.get_device_properties(at) for at in range(cuda.device_count())]
        first = chip_of(found[0]), found[0].multi_processor_count
        return [each.name for each in found], Source.MEASURED.value, *first
