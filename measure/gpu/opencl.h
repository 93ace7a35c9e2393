// Put before a kernel's own source, this runs it under OpenCL. What a warp does together is
// emulated through local memory, by the layouts in the vendors' documents.
#define KERNEL(threads) __kernel void
#define BEGIN(threads, bytes) \
  __local uint4 arena[(bytes) / 16 + 1]; \
  __local char *shared = (__local char *)arena; \
  __local float lanes[(threads) * 12]; \
  Copies copies; \
  copies.started = copies.landed = copies.groups = 0
#define DEVICE static inline
#define GLOBAL __global
#define SHARED __local
#define UNROLL
#define ROLLED
#define STEPS
#define THREAD ((int)get_local_id(0))
#define BLOCK ((int)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define MATH(name) name
typedef float2 f32x2;
typedef float4 f32x4;
typedef int2 i32x2;
typedef int4 i32x4;
typedef uint2 u32x2;
typedef uint4 u32x4;

DEVICE float from_half(ushort bits) { return vload_half(0, (half *)&bits); }
DEVICE ushort to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}
#define PICK(low, low_half, high, high_half) \
  ((low) >> 16 * (low_half) & 0xffff | (high) >> 16 * (high_half) << 16)
#define ZIP(first, second, upper) as_uint(shuffle2( \
    as_uchar4((uint)(first)), as_uchar4((uint)(second)), (uchar4)(0, 4, 1, 5) + (uchar)(2 * (upper))))

#define SHUFFLE(x, apart) shuffled(lanes, x, apart)
DEVICE float shuffled(__local float *lanes, float x, int apart) {
  lanes[THREAD] = x;
  BARRIER();
  x = lanes[THREAD ^ apart];
  BARRIER();
  return x;
}

// A copy spoils its place at once and lands as late as it may, so that any race shows.
#define PENDING 512  // more than the limit on registers allows
typedef struct {
  int started, landed, groups, words[PENDING], group[PENDING];
  __local uint *to[PENDING];
  __global const uint *from[PENDING];
} Copies;
#define COPY(size, to, from, wanted) \
  start_copy(&copies, size / 4, (__local uint *)(to), (wanted) ? (__global const uint *)(from) : 0)
#define COMMIT() ++copies.groups
#define WAIT(left) land(&copies, copies.groups - (left))
DEVICE void start_copy(Copies *copies, int words, __local uint *to, __global const uint *from) {
  int at = copies->started++ % PENDING;
  copies->words[at] = words, copies->group[at] = copies->groups;
  copies->to[at] = to, copies->from[at] = from;
  for (int word = 0; word < words; ++word) to[word] = ~0u;
}
DEVICE void land(Copies *copies, int groups) {
  for (; copies->landed < copies->started; ++copies->landed) {
    int at = copies->landed % PENDING;
    if (copies->group[at] >= groups) break;
    for (int word = 0; word < copies->words[at]; ++word)
      copies->to[at][word] = copies->from[at] ? copies->from[at][word] : 0;
  }
}

DEVICE float2 halves(uint pair) { return (float2)(from_half(pair), from_half(pair >> 16)); }
DEVICE float2 bfloats(uint pair) { return as_float2((uint2)(pair << 16, pair >> 16 << 16)); }
#define DOT2(c, a, b) c += dot(halves(a), halves(b))
DEVICE int by_bytes(uint a, uint b, int a_is_signed, int b_is_signed) {
  int4 left = a_is_signed ? convert_int4(as_char4(a)) : convert_int4(as_uchar4(a));
  int4 terms = left * (b_is_signed ? convert_int4(as_char4(b)) : convert_int4(as_uchar4(b)));
  return terms.x + terms.y + terms.z + terms.w;
}
#define SIGNED_DOT4(c, a, b) c += by_bytes(a, b, 1, 1)

// Each lane shows its part of a row in the slot 0 or 1, and of a column in the slot 2.
#define SHOW_halves(slot, low, high) \
  vstore4((float4)(halves(low), halves(high)), THREAD * 3 + slot, lanes)
#define SHOW_bfloats(slot, low, high) \
  vstore4((float4)(bfloats(low), bfloats(high)), THREAD * 3 + slot, lanes)
#define SHOW_bytes(slot, low, high) \
  vstore4(as_float4((uint4)(low, high, 0, 0)), THREAD * 3 + slot, lanes)

// The four lanes `first` + `step` × (0 to 3) hold one row's or column's elements of the depth.
DEVICE float row_by_column(__local float *lanes, int step, int row, int slot, int column) {
  float sum = 0;
  for (int part = 0; part < 4; ++part)
    sum += dot(vload4((row + part * step) * 3 + slot, lanes),
               vload4((column + part * step) * 3 + 2, lanes));
  return sum;
}
DEVICE int bytes_by_bytes(__local float *lanes, int step, int row, int slot, int column,
                          int row_is_signed, int column_is_signed) {
  int sum = 0;
  for (int part = 0; part < 4; ++part) {
    uint4 a = as_uint4(vload4((row + part * step) * 3 + slot, lanes));
    uint4 b = as_uint4(vload4((column + part * step) * 3 + 2, lanes));
    sum += by_bytes(a.x, b.x, row_is_signed, column_is_signed);
    sum += by_bytes(a.y, b.y, row_is_signed, column_is_signed);
  }
  return sum;
}
#define FLOAT_SUM(place) row_by_column(lanes, place)
#define BYTE_SUM(place) bytes_by_bytes(lanes, place, is_signed.x, is_signed.y)

#define MMA_PLACE(i) 1, THREAD / 4 * 4, i / 2, THREAD / 32 * 32 + (THREAD % 4 * 2 + i % 2) * 4
#define MMA_OF(show, sum, c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) { \
    show(0, a0, a1), show(1, a2, a3), show(2, b0, b1), BARRIER(); \
    c0 += sum(MMA_PLACE(0)), c1 += sum(MMA_PLACE(1)); \
    c2 += sum(MMA_PLACE(2)), c3 += sum(MMA_PLACE(3)), BARRIER(); }
#define MMA(...) MMA_OF(SHOW_halves, FLOAT_SUM, __VA_ARGS__)
#define MMA_BF16(...) MMA_OF(SHOW_bfloats, FLOAT_SUM, __VA_ARGS__)
#define MMA_BYTES(left, right, ...) { \
    const int2 is_signed = (int2)((left)255 < 0, (right)255 < 0); \
    MMA_OF(SHOW_bytes, BYTE_SUM, __VA_ARGS__) }

#define MFMA_PLACE(i) 16, THREAD / 64 * 64 + THREAD % 64 / 16 * 4 + i, 0, \
                      THREAD / 64 * 64 + THREAD % 16
#define MFMA_OF(show, sum, c0, c1, c2, c3, a0, a1, b0, b1) { \
    show(0, a0, a1), show(2, b0, b1), BARRIER(); \
    c0 += sum(MFMA_PLACE(0)), c1 += sum(MFMA_PLACE(1)); \
    c2 += sum(MFMA_PLACE(2)), c3 += sum(MFMA_PLACE(3)), BARRIER(); }
#define MFMA(...) MFMA_OF(SHOW_halves, FLOAT_SUM, __VA_ARGS__)
#define MFMA_BF16(...) MFMA_OF(SHOW_bfloats, FLOAT_SUM, __VA_ARGS__)
#define SIGNED_MFMA(...) { \
    const int2 is_signed = 1; \
    MFMA_OF(SHOW_bytes, BYTE_SUM, __VA_ARGS__) }
