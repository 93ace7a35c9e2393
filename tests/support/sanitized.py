"""Run a GPU's source as plain C under the sanitizers, to see what would fault or hang a GPU.

No address and no branch round a barrier depends on data, so each thread runs alone, on zeros.
"""

import subprocess
import tempfile
from pathlib import Path

from nltsp.runtime.gpu.launches import plan_in

# Each array has its exact size, and each vector its alignment. `met` sums up the barriers, shuffles
# and matrix instructions that a thread has reached.
_HEADER = """
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
static int THREAD, BLOCK;
static unsigned long met;
static char *shared;
#define __OPENCL_VERSION__
#define KERNEL(threads) static void
#define BEGIN(threads, bytes)
#define DEVICE static inline
#define GLOBAL
#define SHARED
#define UNROLL
#define ROLLED
#define STEPS
#define MATH(name) name##f
#define BARRIER() (met = met * 31 + __LINE__)
#define SHUFFLE(x, apart) (BARRIER(), x)
#define MMA(...) { volatile float all[] = {__VA_ARGS__}; BARRIER(); }
#define MMA_BF16 MMA
#define MMA_BYTES(left, right, ...) MMA(__VA_ARGS__)
#define ZIP(first, second, upper) ((first) | (second))
#define PICK(low, low_half, high, high_half) ((low) | (high))
#define COMMIT()
#define WAIT(left)
#define VECTORS(name, type) \\
  typedef struct __attribute__((aligned(8))) { type x, y; } name##x2; \\
  typedef struct __attribute__((aligned(16))) { type x, y, z, w; } name##x4;
VECTORS(f32, float) VECTORS(i32, int) VECTORS(u32, unsigned)
typedef unsigned bytes4;
typedef u32x2 bytes8;
typedef u32x4 bytes16;
#define COPY(size, to, from, wanted) *(bytes##size *)(to) = *(const bytes##size *)(from)
DEVICE float from_half(unsigned short bits) { return bits; }
DEVICE unsigned short to_half(float x) { return 0; }
#define RUN(call, blocks, threads, bytes) \\
  shared = calloc(bytes, 1); \\
  for (int at = 0; at < 4 && at < blocks; ++at) { \\
    unsigned long first; \\
    BLOCK = at % 2 ? blocks - 1 - at / 2 : at / 2; \\
    for (THREAD = 0; THREAD < threads; ++THREAD) { \\
      met = 0, call; \\
      if (THREAD && met != first) return fputs("its threads part at a barrier", stderr), 1; \\
      first = met; \\
    } \\
  }
"""
_OPTIONS = "-w -fsanitize=address,alignment,bounds,signed-integer-overflow -fno-sanitize-recover"


def hazard(source):
    """What the first and the last blocks of its kernels do wrong, or nothing."""
    plan = plan_in(source)
    tensors = plan.arrays
    arrays = {tensor.name: f"array{at}" for at, tensor in enumerate(tensors)}
    lines = [f"void *{arrays[t.name]} = calloc({t.size_bytes}, 1);" for t in tensors]
    for each in plan.calls:
        call = f"{each.kernel}({', '.join(arrays[name] for name, _ in each.arguments)})"
        lines.append(f"RUN({call}, {each.blocks}, {each.threads}, {each.shared_bytes})")
    text = "\n".join([_HEADER, source, "int main() {", *lines, "_Exit(0); }"])
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "kernel")
        words = ["gcc", *_OPTIONS.split(), "-xc", "-", "-lm", "-o", program]
        subprocess.run(words, input=text, text=True, check=True)
        done = subprocess.run([program], capture_output=True, text=True)
    return done.stderr if done.returncode else ""
