#ifndef __OPENCL_VERSION__
#define GLOBAL
#define SHARED
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#endif
typedef float f32;
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long i64;
typedef unsigned long u64;
// Only their bits. In registers, a vector of a narrow type is packed into words.
typedef unsigned short f16, bf16;

DEVICE f32 float_of(u32 bits) { union { u32 bits; f32 x; } u; u.bits = bits; return u.x; }
DEVICE u32 bits_of(f32 x) { union { u32 bits; f32 x; } u; u.x = x; return u.bits; }
DEVICE f32 from_bfloat(bf16 bits) { return float_of((u32)bits << 16); }
#ifndef ROUNDS_TO_BFLOAT
// To the nearest, and a tie to the even one. The carry would make a NaN an infinity or a zero.
DEVICE bf16 to_bfloat(f32 x) {
  return x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}
#endif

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
DEVICE u8 byte_at(const u32 *words, int at) { return words[at / 4] >> at % 4 * 8; }
DEVICE void set_byte(u32 *words, int at, u8 bits) {
  words[at / 4] = at % 4 ? words[at / 4] | (u32)bits << at % 4 * 8 : bits;
}
// Four bytes that lie evenly apart.
DEVICE u32 quad(const u32 *words, int a, int b, int c, int d) {
  if (a % 4 == 0 && d == a + 3) return words[a / 4];
  return PICK(ZIP(words[a / 4], words[b / 4], a % 4 / 2), a % 2,
              ZIP(words[c / 4], words[d / 4], a % 4 / 2), a % 2);
}

// AMD multiplies only signed bytes. An unsigned one is itself with the top bit flipped, less -128.
#define FLIP(type) ((type)255 > 0 ? 0x80808080u : 0u)
#define DOT4_BYTES(left, right, c, a, b) { \
    const u32 p = FLIP(left), q = FLIP(right); \
    i32 t = p && q ? -4 * 128 * 128 : 0; \
    SIGNED_DOT4(c, (a) ^ p, (b) ^ q); \
    if (p) SIGNED_DOT4(t, p, (b) ^ q); \
    if (q) SIGNED_DOT4(t, (a) ^ p, q); \
    c = (u32)c - t; }
#define MFMA_BYTES(left, right, c0, c1, c2, c3, a0, a1, b0, b1) { \
    const u32 p = FLIP(left), q = FLIP(right); \
    i32 t0 = p && q ? -32 * 128 * 128 : 0, t1 = t0, t2 = t0, t3 = t0; \
    SIGNED_MFMA(c0, c1, c2, c3, (a0) ^ p, (a1) ^ p, (b0) ^ q, (b1) ^ q); \
    if (p) SIGNED_MFMA(t0, t1, t2, t3, p, p, (b0) ^ q, (b1) ^ q); \
    if (q) SIGNED_MFMA(t0, t1, t2, t3, (a0) ^ p, (a1) ^ p, q, q); \
    c0 = (u32)c0 - t0, c1 = (u32)c1 - t1, c2 = (u32)c2 - t2, c3 = (u32)c3 - t3; }

// The row that a lookup reads: a negative one counts from the end, and a stray one is the nearest.
DEVICE int row_within(i64 row, int rows) {
  row += row < 0 ? rows : 0;
  return row < 0 ? 0 : row < rows ? row : rows - 1;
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
// The bits of 1 / 2π after its point, in words. An array would be kept in memory.
DEVICE u64 word_of_turn(int at) {
  return at == 0 ? 0x28be60db9391054aul : at == 1 ? 0x7f09d5f47d4d3770ul
       : at == 2 ? 0x36d8a5664f10e410ul : at == 3 ? 0x7f9458eaf7aef158ul : 0;
}
DEVICE u64 bits_of_turn(int first) {
  int at = (first + 256) / 64 - 4, shift = (first + 256) % 64;
  return word_of_turn(at) << shift | word_of_turn(at + 1) >> 1 >> (63 - shift);
}
// The sine of an angle that is not negative, so many quarter turns on. Whole turns are dropped in
// fixed point, so a large angle is as exact as a small one.
DEVICE f32 wave_f32(f32 x, int quarters) {
  int power = (int)(bits_of(x) >> 23 & 255) - 150;
  u64 digits = (bits_of(x) & 0x7fffff) | 0x800000;
  u64 turn = digits * bits_of_turn(power) + (digits * (bits_of_turn(power + 64) >> 32) >> 32);
  u64 nearest = (turn + (1ul << 61)) >> 62;
  f32 r = x < 0.75f ? x : (f32)(i64)(turn - (nearest << 62)) * 3.40612158e-19f, s = r * r;
  f32 odd = r * (1 + s * (-1 / 6.f + s * (1 / 120.f + s * (-1 / 5040.f + s * (1 / 362880.f)))));
  f32 even = 1 + s * (-1 / 2.f + s * (1 / 24.f + s * (-1 / 720.f + s * (1 / 40320.f))));
  quarters += (int)nearest;
  return (quarters & 1 ? even : odd) * (quarters & 2 ? -1 : 1) + (x - x);
}
DEVICE f32 sin_f32(f32 x) { return MATH(copysign)(1.f, x) * wave_f32(MATH(fabs)(x), 0); }
DEVICE f32 cos_f32(f32 x) { return wave_f32(MATH(fabs)(x), 1); }
DEVICE f32 erf_f32(f32 x) {  // Abramowitz and Stegun, formula 7.1.26
  f32 s = x * x, t = 1 / (1 + 0.3275911f * MATH(fabs)(x));
  f32 terms = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  f32 far = 1 - t * (0.254829592f + t * (-0.284496736f + t * terms)) * MATH(exp)(-s);
  return s < 0.01f ? 1.128379167f * x * (1 + s * (s / 10 - 1 / 3.f)) : x < 0 ? -far : far;
}
