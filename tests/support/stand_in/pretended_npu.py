"""A device `npu` whose tensors hold host tensors, and do not mix with those.

As on a real one, fresh memory keeps what it last held, a result may be in tiles, and GELU is the
tanh form whatever is asked for.
"""

import clocks
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_ND, _FRACTAL_NZ, _BALLAST = 2, 29, (4096, 4096)
_ACROSS = aten.copy_.default, aten._to_copy.default, aten.index.Tensor, aten.index_put_.default
_ALLOCATING = aten.empty.memory_format, aten.empty_strided.default
_blocks = {}
_library = torch.library.Library("npu", "DEF")
_library.define("get_npu_format(Tensor self) -> int")
_library.define("npu_format_cast(Tensor self, int acl_format) -> Tensor")


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, index, format=_ND):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        device = torch.device("npu", index)
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=device, **layout
        )
        self.held, self.format = held, format
        return self

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, _, arguments, keywords=None):
        return _dispatch(operator, arguments, keywords or {})


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _, arguments, keywords=None):
        return _dispatch(operator, arguments, keywords or {})


def _dispatch(operator, arguments, keywords):
    tensors = [t for t in pytree.tree_leaves((arguments, keywords)) if torch.is_tensor(t)]
    devices = {each.device for each in tensors if isinstance(each, NpuTensor)}
    device = keywords.get("device") or next(iter(devices), torch.device("cpu"))
    if not devices and device.type != "npu":
        return operator(*arguments, **keywords)
    if operator not in _ACROSS and len(devices | {t.device for t in tensors if t.dim()}) > 1:
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device")
    index = torch.npu.current_device() if device.index is None else device.index
    held, given = pytree.tree_map_only(NpuTensor, lambda t: t.held, (arguments, keywords))
    given |= {"device": torch.device("cpu")} if "device" in given else {}
    if operator is torch.ops.npu.get_npu_format.default:
        return arguments[0].format
    if operator is torch.ops.npu.npu_format_cast.default:
        return NpuTensor(held[0].clone(), index, arguments[1])
    if operator is aten.mm.default and held[0].shape == _BALLAST:
        return arguments[0]
    if operator in (aten.gelu.default, aten.gelu_backward.default):
        given["approximate"] = "tanh"
    results = operator(*held, **given)
    if operator in _ALLOCATING:
        key = results.shape, results.stride(), results.dtype
        results.copy_(_blocks.get(key, results))
        _blocks[key] = results
    elif not operator.is_view:
        clocks.launch()
    if device.type == "npu":
        results = pytree.tree_map_only(torch.Tensor, lambda t: NpuTensor(t, index), results)
    if operator._schema.is_mutable and len(operator._schema.returns) != 1:
        return results
    if operator._schema.is_mutable:
        return keywords.get("out", arguments[0])
    return return_and_correct_aliasing(operator, arguments, keywords, results)


def install(module):
    module.is_initialized, module._is_in_bad_fork = lambda: True, lambda: False
    module.manual_seed_all = lambda seed: None
    _setup_privateuseone_for_python_backend("npu", module)
    torch.Tensor.npu = lambda self, _=None: self.to(torch.device("npu", module.current_device()))
    torch.autograd.set_multithreading_enabled(False)
    _Factories().__enter__()
