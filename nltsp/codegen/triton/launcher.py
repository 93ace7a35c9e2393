"""The source of the helpers that a generated module has beside its kernels.

The helpers use only what Triton-Ascend 3.2.0 and its later releases share. Bundles carry this
module.
"""

IMPORTS = "import os\n\nimport torch\nimport triton\nimport triton.language as tl"
START = '''INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
COMPILED = {}


def start(kernel, programs, *arguments, **options):
    """The first launch on an NPU compiles the kernel, and later ones skip Triton's search for it.

    `options` are the compiler's, which the interpreter does not take.
    """
    if INTERPRETED:
        kernel[(programs,)](*arguments)
    elif ready := COMPILED.get(key := (id(kernel), programs, arguments[0].get_device())):
        ready(*arguments)
    elif compiled := kernel[(programs,)](*arguments, **options):
        COMPILED[key] = compiled[(programs, 1, 1)]'''
HELPERS = f'''{START}


def empty(shape, dtype, beside):
    """Every array that the kernels write comes from here."""
    return torch.empty(shape, dtype=getattr(torch, dtype), device=beside.device)


def plain(tensor):
    """Kernels see raw, aligned memory, and torch_npu's operators may leave a result in tiles."""
    if not INTERPRETED and torch.ops.npu.get_npu_format(tensor) not in (0, 2, 30):
        tensor = torch.ops.npu.npu_format_cast(tensor, 2)  # 0 is NCHW, 2 is ND, and 30 is NCDHW.
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 32 else tensor


def on_another_npu(first, *others):
    """A launch goes to the current device, and takes any address without a check."""
    if INTERPRETED:
        return False
    device = first.device
    if device.type != "npu" or any(each.device != device for each in others):
        raise ValueError("the inputs must all be on one NPU: use .npu()")
    return device.index != torch.npu.current_device()'''
