#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define BEGIN(threads, bytes) extern __shared__ __align__(128) char shared[]
#define DEVICE static __device__ __forceinline__
#define THREAD ((int)threadIdx.x)
#define BLOCK ((int)blockIdx.x)
#define BARRIER() __syncthreads()
#define STEPS UNROLL
#define SHUFFLE(x, apart) __shfl_xor_sync(~0u, x, apart)
#define MATH(name) name##f
typedef float2 f32x2;
typedef float4 f32x4;
typedef int2 i32x2;
typedef int4 i32x4;
typedef uint2 u32x2;
typedef uint4 u32x4;

DEVICE float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#if __CUDA_ARCH__ >= 800
#define ROUNDS_TO_BFLOAT
DEVICE unsigned short to_bfloat(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
// The bytes of one half of each of two words, in turns.
#define ZIP(first, second, upper) __byte_perm(first, second, 0x5140 + 0x2222 * (upper))
#define PICK(low, low_half, high, high_half) \
  __byte_perm(low, high, 0x5410 + 0x22 * (low_half) + 0x2200 * (high_half))

// Copies that land later. Where one is not wanted, zeros land.
#define COPY(size, to, from, wanted) COPY_##size(size, to, from, wanted)
#define COPY_4(...) COPY_BY("ca", __VA_ARGS__)
#define COPY_8(...) COPY_BY("ca", __VA_ARGS__)
#define COPY_16(...) COPY_BY("cg", __VA_ARGS__)
#define COPY_BY(cache, size, to, from, wanted) \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], " #size ", %2;" ::"r"( \
      (unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"((wanted) ? size : 0) : "memory")
#define COMMIT() asm volatile("cp.async.commit_group;" ::: "memory")
#define WAIT(left) asm volatile("cp.async.wait_group %0;" ::"n"(left) : "memory")

// a0 and a1 are of one row, and a2 and a3 of the row 8 below it.
#define PTX_i8 ".s8"
#define PTX_u8 ".u8"
#if __CUDA_ARCH__ >= 800
#define MMA_OF(shape, types, sums, c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) \
  asm volatile("mma.sync.aligned." shape ".row.col" types \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sums(c0), sums(c1), sums(c2), sums(c3) \
      : "r"(a0), "r"(a2), "r"(a1), "r"(a3), "r"(b0), "r"(b1))
#define MMA(...) MMA_OF("m16n8k16", ".f32.f16.f16.f32", "+f", __VA_ARGS__)
#define MMA_BF16(...) MMA_OF("m16n8k16", ".f32.bf16.bf16.f32", "+f", __VA_ARGS__)
#define MMA_BYTES(left, right, ...) \
  MMA_OF("m16n8k32", ".s32" PTX_##left PTX_##right ".s32", "+r", __VA_ARGS__)
#else
#define QUARTER_MMA(left, right, c0, c1, a, b) \
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32" PTX_##left PTX_##right ".s32 " \
      "{%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(c0), "+r"(c1) : "r"(a), "r"(b))
#define MMA_BYTES(left, right, c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) { \
    QUARTER_MMA(left, right, c0, c1, a0, b0); QUARTER_MMA(left, right, c2, c3, a2, b0); \
    QUARTER_MMA(left, right, c0, c1, a1, b1); QUARTER_MMA(left, right, c2, c3, a3, b1); }
#define HALF_MMA(c0, c1, c2, c3, upper, lower, b) \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 " \
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(upper), "r"(lower), "r"(b))
#define MMA(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) \
  { HALF_MMA(c0, c1, c2, c3, a0, a2, b0); HALF_MMA(c0, c1, c2, c3, a1, a3, b1); }
#endif
