"""Parse the text of Triton's first IR, as far as a walk over it needs.

The text is the one form of that IR which every Triton gives, and which passes between processes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_QUOTED_NAME = re.compile(r'^([^"]*)"(\w+\.[\w.]+)"\(')
_LOCATION = re.compile(r" ?loc\(")
_NAME = re.compile(r"%[\w.$#-]+")
_HEAD = re.compile(r"(?:(%[^=]*?) = )?([\w.]+)(.*)")
_ATTRIBUTES = re.compile(r"\{[^{}]*\}")
_SHAPE = re.compile(r"<((?:\d+x)+)")
_ELEMENT = re.compile(r"(?:\b|x)(bf16|[su]?i\d+|f\d+\w*)\b")


@dataclass
class IrBlock:
    """A basic block: the names of its arguments, and its operations."""

    label: str
    arguments: list[str]
    operations: list[IrOperation] = field(default_factory=list)


@dataclass(eq=False)
class IrOperation:
    """One operation. `text` is all that follows its name, up to the end of its last region."""

    name: str
    results: list[str]
    operands: list[str]
    text: str
    regions: list[list[IrBlock]] = field(default_factory=list)

    @cached_property
    def result_type(self) -> tuple[tuple[int, ...], str]:
        """The shape and the element type of the first result, where the text shows them."""
        types = _ATTRIBUTES.sub("", self.text).rpartition(" : ")[2]
        parts = re.split(" -> | to ", types)
        chosen = parts[-1] if len(parts) > 1 else types.rpartition(", ")[2] or types
        shape, element = _SHAPE.search(chosen), _ELEMENT.search(chosen)
        extents = tuple(map(int, shape[1].split("x")[:-1])) if shape else ()
        return extents, element[1] if element else ""

    @cached_property
    def numbers(self) -> dict[str, list[int]]:
        """The attributes that are whole numbers, or lists of them."""
        pattern = r"([\w.]+) = (?:dense<\[?|array<i32: )?(-?\d+(?:, -?\d+)*)"
        return {name: [*map(int, each.split(","))] for name, each in re.findall(pattern, self.text)}

    @cached_property
    def word(self) -> str:
        """The first word of the text: a predicate, an axis or a constant."""
        return re.split("[ ,]", self.text.strip().removeprefix("dense<"))[0].removesuffix(">")

    @cached_property
    def size(self) -> int:
        """How many operations this is, with those in its regions."""
        inner = (block for region in self.regions for block in region)
        return 1 + sum(each.size for block in inner for each in block.operations)


def functions_in(text: str) -> dict[str, IrOperation]:
    """A module's functions by name. The kernel has the empty name."""
    top = IrOperation("", [], [], "", [[IrBlock("", [])]])
    open_operations = [top]
    for raw in text.splitlines():
        # Strings hold the user's text: the paths of files, and messages.
        line = _STRING.sub("_", _QUOTED_NAME.sub(r"\1\2(", raw))
        line = _without_locations(line).partition("//")[0].strip()
        if not line or line[0] == "#":
            continue
        holder = open_operations[-1]
        if line[0] == "^":
            region = holder.regions[-1]
            region[:] = [block for block in region if block.operations]
            region.append(IrBlock(re.split("[(:]", line)[0], _NAME.findall(line)))
        elif line[0] == "}" and line[-1] == "{":
            holder.regions.append([IrBlock("", [])])
        elif line[0] == "}":
            open_operations.pop().text += line[1:]
        else:
            holder.regions[-1][-1].operations.append(operation := _operation(line))
            if operation.regions:
                open_operations.append(operation)
    (module,) = top.regions[0][0].operations
    return {
        "" if each.word == "public" else callee(each): each
        for each in module.regions[0][0].operations
        if each.name == "tt.func"
    }


def callee(operation: IrOperation) -> str:
    """The name of the function that an operation calls or defines."""
    return operation.text.partition("@")[2].partition("(")[0]


def _operation(line: str) -> IrOperation:
    head = _HEAD.match(line)
    if not head:
        raise ValueError(f"its IR has the unknown line {line!r:.60}")
    named, name, text = head.groups()
    results: list[str] = []
    for each in (named or "").split(", "):
        stem, _, count = each.partition(":")
        results += [f"{stem}#{at}" for at in range(int(count))] if count else [stem] * bool(stem)
    operation = IrOperation(name, results, _NAME.findall(text), text)
    if line[-1] == "{":
        # A function, and a loop with `%name = %start`, name their arguments in their first line.
        bound = operation.operands if name == "tt.func" else re.findall(r"(%[\w.$-]+) = %", text)
        operation.operands = [each for each in operation.operands if each not in bound]
        operation.regions.append([IrBlock("", bound)])
        operation.text = text[:-1]
    return operation


def _without_locations(line: str) -> str:
    while found := _LOCATION.search(line):
        depth, end = 1, found.end()
        while depth and end < len(line):
            depth += (line[end] == "(") - (line[end] == ")")
            end += 1
        line = line[: found.start()] + line[end:]
    return line
