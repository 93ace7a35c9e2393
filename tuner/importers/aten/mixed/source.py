"""A graph of ATen operators as Python source, which needs only torch."""

import textwrap

from torch import fx

from tuner.backends.exported import MARK

_START = f'''"""A part of a network that runs in PyTorch. It is {MARK}."""

import math
import operator
from math import inf, nan

import torch
from torch import device
'''


def source_of_module(module: fx.GraphModule) -> str:
    """The source of a class `Part`, whose `forward` is the module's. It must have no weights."""
    return f"{_START}\n\n{_class('Part', module)}"


def _class(name: str, module: fx.GraphModule) -> str:
    """The source of a module's class, with an attribute for each branch or body of a loop."""
    parts = []
    for child, graph in module.named_children():
        assert isinstance(graph, fx.GraphModule)
        parts.append(f"{_class(f'_{child}', graph)}\n{child} = _{child}().forward\n")
    body = "\n".join([*parts, module.code.strip() + "\n"])
    return f"class {name}:\n{textwrap.indent(body, '    ')}"
