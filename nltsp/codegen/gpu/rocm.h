#define KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define BEGIN(threads, bytes) __attribute__((shared, aligned(128))) char shared[(bytes) + !(bytes)]
#define DEVICE static inline __attribute__((device, always_inline))
#define THREAD ((int)__builtin_amdgcn_workitem_id_x())
#define BLOCK ((int)__builtin_amdgcn_workgroup_id_x())
#define BARRIER() { \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \
    __builtin_amdgcn_s_barrier(); \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"); }
// Unrolled in full, all the reads of a chunk are moved before its first product, and spill.
#define STEPS _Pragma("unroll 2")
#define AS(type, x) __builtin_bit_cast(type, x)
#define SHUFFLE(x, apart) \
  AS(float, __builtin_amdgcn_ds_bpermute((THREAD % 64 ^ (apart)) * 4, AS(int, x)))
#define MATH(name) __builtin_##name##f
#define VECTOR(name, type, size) typedef type name __attribute__((ext_vector_type(size)))
VECTOR(f32x2, float, 2);
VECTOR(f32x4, float, 4);
VECTOR(i32x2, int, 2);
VECTOR(i32x4, int, 4);
VECTOR(u32x2, unsigned, 2);
VECTOR(u32x4, unsigned, 4);
VECTOR(f16x2, _Float16, 2);
VECTOR(f16x4, _Float16, 4);
VECTOR(i16x2, short, 2);
VECTOR(i16x4, short, 4);

DEVICE float from_half(unsigned short bits) { return (float)AS(_Float16, bits); }
DEVICE unsigned short to_half(float x) { return AS(unsigned short, (_Float16)x); }
// The bytes of one half of each of two words, in turns.
#define ZIP(first, second, upper) \
  __builtin_amdgcn_perm(second, first, 0x05010400 + 0x02020202 * (upper))
#define PICK(low, low_half, high, high_half) \
  __builtin_amdgcn_perm(high, low, 0x05040100 + 0x0202 * (low_half) + 0x02020000 * (high_half))

#define DOT2(c, a, b) c = __builtin_amdgcn_fdot2(AS(f16x2, a), AS(f16x2, b), c, false)
#define SIGNED_DOT4(c, a, b) c = __builtin_amdgcn_sdot4(a, b, c, false)
#define MFMA_OF(name, sums, operand, c0, c1, c2, c3, a, b) { \
    sums c = {c0, c1, c2, c3}; \
    c = __builtin_amdgcn_mfma_##name(AS(operand, a), AS(operand, b), c, 0, 0, 0); \
    c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w; }
#define MFMA_AT_ONCE(name, sums, operand, c0, c1, c2, c3, a0, a1, b0, b1) { \
    u32x2 a_pair = {a0, a1}, b_pair = {b0, b1}; \
    MFMA_OF(name, sums, operand, c0, c1, c2, c3, a_pair, b_pair) }
#define MFMA_IN_TWO(name, sums, operand, c0, c1, c2, c3, a0, a1, b0, b1) { \
    MFMA_OF(name, sums, operand, c0, c1, c2, c3, a0, b0) \
    MFMA_OF(name, sums, operand, c0, c1, c2, c3, a1, b1) }
#define MFMA(...) MFMA_AT_ONCE(f32_16x16x16f16, f32x4, f16x4, __VA_ARGS__)
#ifdef __gfx908__
#define MFMA_BF16(...) MFMA_IN_TWO(f32_16x16x8bf16, f32x4, i16x2, __VA_ARGS__)
#else
#define MFMA_BF16(...) MFMA_AT_ONCE(f32_16x16x16bf16_1k, f32x4, i16x4, __VA_ARGS__)
#endif
#if defined(__gfx908__) || defined(__gfx90a__)
#define SIGNED_MFMA(...) MFMA_IN_TWO(i32_16x16x16i8, i32x4, int, __VA_ARGS__)
#else
#define SIGNED_MFMA(...) MFMA_AT_ONCE(i32_16x16x32_i8, i32x4, long, __VA_ARGS__)
#endif
