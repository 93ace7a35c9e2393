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
#define DOT2(c, a, b) c += dot(halves(a), halves(b))
#define SHOW(slot, low, high) vstore4((float4)(halves(low), halves(high)), THREAD * 3 + slot, lanes)

// The four lanes `first` + `step` × (0 to 3) hold one row's or column's 16 elements of the depth.
DEVICE float row_by_column(__local float *lanes, int step, int row, int slot, int column) {
  float sum = 0;
  for (int part = 0; part < 4; ++part)
    sum += dot(vload4((row + part * step) * 3 + slot, lanes),
               vload4((column + part * step) * 3 + 2, lanes));
  return sum;
}
#define MMA_RESULT(i) row_by_column(lanes, 1, THREAD / 4 * 4, i / 2, \
                                    THREAD / 32 * 32 + (THREAD % 4 * 2 + i % 2) * 4)
#define MMA(c0, c1, c2, c3, a0, a1, a2, a3, b0, b1) { \
    SHOW(0, a0, a1), SHOW(1, a2, a3), SHOW(2, b0, b1), BARRIER(); \
    c0 += MMA_RESULT(0), c1 += MMA_RESULT(1), c2 += MMA_RESULT(2), c3 += MMA_RESULT(3), BARRIER(); }
#define MFMA_RESULT(i) row_by_column(lanes, 16, THREAD / 64 * 64 + THREAD % 64 / 16 * 4 + i, 0, \
                                     THREAD / 64 * 64 + THREAD % 16)
#define MFMA(c0, c1, c2, c3, a0, a1, b0, b1) { \
    SHOW(0, a0, a1), SHOW(2, b0, b1), BARRIER(); \
    c0 += MFMA_RESULT(0), c1 += MFMA_RESULT(1), c2 += MFMA_RESULT(2), c3 += MFMA_RESULT(3), BARRIER(); }
