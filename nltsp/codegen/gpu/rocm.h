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

DEVICE float from_half(unsigned short bits) { return (float)AS(_Float16, bits); }
DEVICE unsigned short to_half(float x) { return AS(unsigned short, (_Float16)x); }
#define PICK(low, low_half, high, high_half) \
  __builtin_amdgcn_perm(high, low, 0x05040100 + 0x0202 * (low_half) + 0x02020000 * (high_half))

#define DOT2(c, a, b) c = __builtin_amdgcn_fdot2(AS(f16x2, a), AS(f16x2, b), c, false)
#define MFMA(c0, c1, c2, c3, a0, a1, b0, b1) { \
    u32x2 a_pair = {a0, a1}, b_pair = {b0, b1}; \
    f32x4 c = {c0, c1, c2, c3}; \
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(AS(f16x4, a_pair), AS(f16x4, b_pair), c, 0, 0, 0); \
    c0 = c.x, c1 = c.y, c2 = c.z, c3 = c.w; }
