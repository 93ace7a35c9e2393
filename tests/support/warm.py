"""Real compiler workers that outlive a device, since starting one takes longer than most tests."""

from dataclasses import replace

from measure.workers.pool import Pool
from nltsp.runtime.cpu.toolchain import Runtime


class KeptPool(Pool):
    def close(self):
        """`WarmPools.close` does it."""
        self._is_interrupted = False


class WarmPools:
    """Stands in for `Pool`. Only workers that know nothing of the workload are shared."""

    def __init__(self, new_folder):
        self.new_folder, self.kept = new_folder, {}

    def __call__(self, spec, size, folder):
        role = spec.handler.rpartition(":")[2]
        if role not in ("CpuBuilder", "VendorCompiler", "VendorInterpreter"):
            return Pool(spec, size, folder)
        # A builder's other arguments are files of the device, which go when the device does.
        key = role, spec.arguments[0] if role == "CpuBuilder" else spec.arguments
        if key not in self.kept:
            home = self.new_folder()
            if role == "CpuBuilder":
                spec = replace(spec, arguments=(key[1], Runtime.compile(home), home))
            self.kept[key] = KeptPool(spec, size, home)
        return self.kept[key]

    def close(self):
        for pool in self.kept.values():
            Pool.close(pool)
