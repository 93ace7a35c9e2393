"""Stock MetaSchedule, set up to do as well as it can on a float32 convolution or matmul."""

import importlib
import importlib.util
import sys
import types
from typing import Any

import tvm
from tvm import te, topi
from tvm.s_tir.meta_schedule.testing import te_workload

from nltsp.ir.chips.cpu import cpu_target
from tuner.workloads.spec import keys_of
from tuner.workloads.workload import Workload

OPERATORS = ("conv2d", "depthwise_conv2d", "matmul", "batch_matmul")


def skip_intrinsics() -> None:
    """Keep MetaSchedule's workers from importing every tensor intrinsic, which takes a minute."""
    name = "tvm.s_tir.tensor_intrin"
    if name not in sys.modules:
        found = importlib.util.find_spec(name)
        assert found and found.submodule_search_locations
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = list(found.submodule_search_locations)
        importlib.import_module(f"{name}.x86")


def function(workload: Workload, packs: bool = True) -> Any:
    """A workload as a PrimFunc. With `packs`, its weights may be packed, as ours are.

    Any `act` becomes a ReLU.
    """
    name, keys = keys_of(workload.spec)

    def sizes(names: str) -> list[int]:
        return [int(keys[key]) for key in names.split()]

    tensors = [te.placeholder(t.shape, t.dtype, t.name) for t in workload.problem.inputs[:2]]
    if name == "matmul":
        result = topi.matmul(*tensors)
    elif name == "batch_matmul":
        result = topi.nn.batch_matmul(*tensors, transpose_b=False)
    elif name == "depthwise_conv2d":
        *tensors, result = te_workload.depthwise_conv2d_nhwc(
            *sizes("n h w c k stride pad dilation")
        )
    elif keys.get("layout") == "nchw":
        result = topi.nn.conv2d_nchw(*tensors, *sizes("stride pad dilation"))
    else:
        *tensors, result = te_workload.conv2d_nhwc(
            *sizes("n h w ci co k stride pad dilation groups")
        )
    if keys.get("bias") == "1":
        tensors.append(te.placeholder(result.shape[-1:], result.dtype, "bias"))
        result = topi.add(result, tensors[-1])
    func = te.create_prim_func([*tensors, topi.nn.relu(result) if "act" in keys else result])
    return func.with_attr("layout_free_buffers", [1]) if packs else func


def target() -> Any:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": cpu_target().cores})
