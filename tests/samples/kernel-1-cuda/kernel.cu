// Kernels for cuda:sm_80, written by nltsp.
// matmul:m=40,n=48,k=64,dtype=float32
//     direct/tiled: predicted; checked through OpenCL on a CPU, with a warp's instructions emulated
//
/* launches: {"format": 1, "chip": "sm_80", "inputs": [
   {"name": "x", "dtype": "float32", "shape": [40, 64]}, 
   {"name": "w", "dtype": "float32", "shape": [64, 48]}], "outputs": [
   {"name": "out", "dtype": "float32", "shape": [40, 48]}], "scratch": [], "launches": [
   {"kernel": "nltsp_0", "blocks": 30, "threads": 64, "shared_bytes": 4096, "arguments": ["x", "w", "out"]}]} */

#ifndef __OPENCL_VERSION__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define BEGIN(threads, bytes) extern __shared__ __align__(128) char shared[]
#define DEVICE static __device__ __forceinline__
#define THREAD ((int)threadIdx.x)
#define BLOCK ((int)blockIdx.x)
#define BARRIER() __syncthreads()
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
#if __CUDA_ARCH__ >= 800
#define MMA(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) \
      : "r"(a0), "r"(a2), "r"(a1), "r"(a3), "r"(b0), "r"(b1))
#else
#define HALF_MMA(c0, c1, c2, c3, upper, lower, b) \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 " \
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(upper), "r"(lower), "r"(b))
#define MMA(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) \
  { HALF_MMA(c0, c1, c2, c3, a0, a2, b0); HALF_MMA(c0, c1, c2, c3, a1, a3, b1); }
#endif
#endif
#ifndef __OPENCL_VERSION__
#define GLOBAL
#define SHARED
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#endif
typedef float f32;
typedef int i32;
typedef unsigned u32;
typedef unsigned short f16;  // only its bits. In registers, two are packed into a u32.

// Move 1, 2 or 4 words between memory and an array of registers.
#define LOAD1(type, space, to, from) (to)[0] = *(const space type *)(from)
#define LOAD2(type, space, to, from) \
  { type##x2 v = *(const space type##x2 *)(from); (to)[0] = v.x, (to)[1] = v.y; }
#define LOAD4(type, space, to, from) { type##x4 v = *(const space type##x4 *)(from); \
    (to)[0] = v.x, (to)[1] = v.y, (to)[2] = v.z, (to)[3] = v.w; }
#define STORE1(type, space, to, from) *(space type *)(to) = (from)[0]
#define STORE2(type, space, to, from) \
  { type##x2 v; v.x = (from)[0], v.y = (from)[1]; *(space type##x2 *)(to) = v; }
#define STORE4(type, space, to, from) { type##x4 v; \
    v.x = (from)[0], v.y = (from)[1], v.z = (from)[2], v.w = (from)[3]; \
    *(space type##x4 *)(to) = v; }
#define CLEAR(words, to) UNROLL for (int word = 0; word < words; ++word) (to)[word] = 0

DEVICE f16 half_at(const u32 *words, int at) { return words[at / 2] >> at % 2 * 16; }
DEVICE void set_half(u32 *words, int at, f16 bits) {
  words[at / 2] = at % 2 ? (words[at / 2] & 0xffff) | (u32)bits << 16 : bits;
}
DEVICE u32 pair(const u32 *words, int low, int high) {
  if (low % 2 == 0 && high == low + 1) return words[low / 2];
  return PICK(words[low / 2], low % 2, words[high / 2], high % 2);
}

DEVICE f32 max_f32(f32 a, f32 b) { return a > b ? a : b; }
DEVICE f32 min_f32(f32 a, f32 b) { return a < b ? a : b; }
DEVICE f32 rsqrt_f32(f32 x) { return 1 / MATH(sqrt)(x); }
DEVICE f32 sigmoid_f32(f32 x) { return 1 / (1 + MATH(exp)(-x)); }
// AMD's compiler has these two only in a library. Near zero their formulas would cancel.
DEVICE f32 tanh_f32(f32 x) {
  f32 s = x * x, near = x * (1 + s * (-1 / 3.f + s * (2 / 15.f - s * (17 / 315.f))));
  return s < 0.04f ? near : 1 - 2 / (MATH(exp)(2 * x) + 1);
}
DEVICE f32 erf_f32(f32 x) {  // Abramowitz and Stegun, formula 7.1.26
  f32 s = x * x, t = 1 / (1 + 0.3275911f * MATH(fabs)(x));
  f32 terms = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  f32 far = 1 - t * (0.254829592f + t * (-0.284496736f + t * terms)) * MATH(exp)(-s);
  return s < 0.01f ? 1.128379167f * x * (1 + s * (s / 10 - 1 / 3.f)) : x < 0 ? -far : far;
}

KERNEL(64) nltsp_0(GLOBAL const f32 *__restrict x_, GLOBAL const f32 *__restrict w_, GLOBAL f32 *__restrict out_) {
  BEGIN(64, 4096);
  SHARED f32 *const out_a = (SHARED f32 *)(shared + 0);
  SHARED f32 *const out_b = (SHARED f32 *)(shared + 2048);
  const int m_0 = BLOCK / 6u;
  const int n_0 = BLOCK % 6u;
  const int m_1 = THREAD / 32u;
  const int m_3 = THREAD / 8u % 4u;
  const int n_3 = THREAD % 8u;
  const int a_row_1 = THREAD / 4u;
  const int a_column_1 = THREAD % 4u;
  const int b_row_1 = THREAD / 2u;
  const int b_column_1 = THREAD % 2u;
  f32 out_acc[1];
  f32 out_a_held[4];
  f32 out_b_held[4];
  out_acc[0] = 0.0f;
  UNROLL for (int k_1 = 0; k_1 < 3; ++k_1) {
    if (a_row_1 < 8) {
      {
        const bool wanted = a_row_1 + m_0 * 8 < 40;
        COPY(16, out_a + ((int)(((int)((a_row_1) / 2u) + a_column_1) % 4u) * 4 + a_row_1 * 16 + k_1 * 128), x_ + (wanted ? a_column_1 * 4 + a_row_1 * 64 + m_0 * 512 + k_1 * 16 : 0), wanted);
      }
    }
    if (b_row_1 < 16) {
      {
        const bool wanted = b_row_1 + k_1 * 16 < 64;
        COPY(16, out_b + (b_column_1 * 4 + b_row_1 * 8 + k_1 * 128), w_ + (wanted ? b_column_1 * 4 + b_row_1 * 48 + n_0 * 8 + k_1 * 768 : 0), wanted);
      }
    }
    COMMIT();
  }
  ROLLED for (int turn = 0; turn < 4; ++turn) {
    WAIT(2);
    BARRIER();
    if (turn + 3 < 4) {
      const int k_1 = turn + 3;
      if (a_row_1 < 8) {
        {
          const bool wanted = a_row_1 + m_0 * 8 < 40;
          COPY(16, out_a + ((int)(((int)((a_row_1) / 2u) + a_column_1) % 4u) * 4 + a_row_1 * 16 + k_1 * 128), x_ + (wanted ? a_column_1 * 4 + a_row_1 * 64 + m_0 * 512 + k_1 * 16 : 0), wanted);
        }
      }
      if (b_row_1 < 16) {
        {
          const bool wanted = b_row_1 + k_1 * 16 < 64;
          COPY(16, out_b + (b_column_1 * 4 + b_row_1 * 8 + k_1 * 128), w_ + (wanted ? b_column_1 * 4 + b_row_1 * 48 + n_0 * 8 + k_1 * 768 : 0), wanted);
        }
      }
    }
    COMMIT();
    {
      const int k_1 = turn + 0;
      UNROLL for (int k_2 = 0; k_2 < 4; ++k_2) {
        LOAD4(f32, SHARED, out_a_held + (0), out_a + ((int)(((int)((m_3) / 2u) + m_1 * 2 + k_2) % 4u) * 4 + m_1 * 64 + m_3 * 16 + k_1 * 128));
        UNROLL for (int k_3 = 0; k_3 < 4; ++k_3) {
          out_b_held[k_3] = out_b[n_3 + k_1 * 128 + k_2 * 32 + k_3 * 8];
        }
        UNROLL for (int k_3 = 0; k_3 < 4; ++k_3) {
          out_acc[0] = (out_acc[0] + (out_a_held[k_3] * out_b_held[k_3]));
        }
      }
    }
  }
  out_[m_0 * 384 + m_1 * 192 + m_3 * 48 + n_0 * 8 + n_3] = out_acc[0];
}
