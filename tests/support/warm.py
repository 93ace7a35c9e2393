"""Real compiler workers that outlive a device, since starting one takes longer than most tests."""

from dataclasses import replace

from measure.workers.pool import Pool
from nltsp.runtime.cpu.toolchain import Runtime


class KeptPool(Pool):
    def close(self):
        """`WarmPools.close` does it."""


class WarmPools:
    """Stands in for `Pool`. Only workers that know nothing of the workload are shared."""

    def __init__(self, new_folder):
        self.new_folder, self.kept = new_folder, {}

    def __call__(self, recipe, size, folder):
        role = recipe.handler.rpartition(":")[2]
        if role not in ("CpuBuilder", "VendorCompiler", "VendorInterpreter"):
            return Pool(recipe, size, folder)
        # A builder's other arguments are files of the device, which go when the device does.
        key = role, recipe.arguments[0] if role == "CpuBuilder" else recipe.arguments
        if key not in self.kept:
            home = self.new_folder()
            if role == "CpuBuilder":
                recipe = replace(recipe, arguments=(key[1], Runtime.compile(home), home))
            self.kept[key] = KeptPool(recipe, size, home)
        return self.kept[key]

    def close(self):
        for pool in self.kept.values():
            Pool.close(pool)
