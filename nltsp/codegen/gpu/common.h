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

// Kahan's summation: what rounding loses joins the next term. An infinite sum has lost nothing.
DEVICE void add_term(f32 *sum, f32 *lost, f32 term) {
  f32 whole = term + *lost, next = *sum + whole;
  *lost = next - next == 0 ? whole - (next - *sum) : 0;
  *sum = next;
}

// A NaN on either side is the result.
DEVICE f32 max_f32(f32 a, f32 b) { return a > b || a != a ? a : b; }
DEVICE f32 min_f32(f32 a, f32 b) { return a < b || a != a ? a : b; }
DEVICE f32 rsqrt_f32(f32 x) { return 1 / MATH(sqrt)(x); }
DEVICE f32 sigmoid_f32(f32 x) { return 1 / (1 + MATH(exp)(-x)); }
// AMD's compiler has these only in a library. Near zero their formulas would cancel.
DEVICE f32 expm1_f32(f32 x) {
  f32 near = x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f)))));
  return MATH(fabs)(x) < 0.15f ? near : MATH(exp)(x) - 1;
}
DEVICE f32 log1p_f32(f32 x) {
  f32 t = x / (2 + x), s = t * t, near = 2 * t * (1 + s * (1 / 3.f + s * (1 / 5.f + s / 7)));
  return MATH(fabs)(x) < 0.25f ? near : MATH(log)(1 + x);
}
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
