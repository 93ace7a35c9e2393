"""Stored records go by these names, so they change only when a program does."""

from dataclasses import dataclass, fields, replace

from tvm import te, tirx

from nltsp.ir import fingerprint
from nltsp.ir.algorithm import Stage, axes
from nltsp.ir.index import Index
from nltsp.ir.nest import BLOCKS, THREADS, For, LoopKind, Nest, Store
from nltsp.ir.values.nodes import Buffer, Const, apply
from tests.support.programs import space_of
from tuner.workloads.tir.prim_func import from_prim_func

X, (AXIS,) = Buffer.of("x", "float32", 8), axes(i=8)
STAGE = Stage.of("y", (AXIS,), apply("mul", X.at(AXIS.var), Const(2, "float32")))
LOOP = For("i", Index.of(8), LoopKind.THREAD, (Store(STAGE.write, STAGE.value),), BLOCKS)


def of_loop(loop):
    return fingerprint.of_nest(Nest((X,), (STAGE.buffer,), (), (loop,)))


def test_fingerprints_stay_as_they_are(golden):
    sketches = space_of("conv2d:h=9,w=9,ci=16,co=32,bias=1,act=relu").sketches[::4]
    lines = [f"stage {fingerprint.of_stages([X], [STAGE])}", f"nest {of_loop(LOOP)}"]
    golden.check("fingerprints", "\n".join(lines + [f"{s.name} {s.fingerprint}" for s in sketches]))


def test_a_new_field_changes_no_fingerprint_and_a_binding_does():
    @dataclass(frozen=True)
    class Later(For):
        hint: int = 0

    assert of_loop(Later(*(getattr(LOOP, each.name) for each in fields(For)))) == of_loop(LOOP)
    assert of_loop(replace(LOOP, binding=THREADS)) != of_loop(LOOP)


def test_a_prim_func_has_the_name_that_the_first_release_gave_it():
    x, k = te.placeholder((8,), "float32", "x"), te.reduce_axis((0, 10), "k")

    def element(i):
        return tirx.if_then_else(tirx.all(i >= 1, i < 9), x[i - 1], 0.0) * i.astype("float32")

    y = te.compute((10,), element, "y")
    z = te.compute((1,), lambda i: te.max(y[k], axis=k), "z")
    assert from_prim_func(te.create_prim_func([x, z])).spec == "prim_func:36e37845f18334a5"
