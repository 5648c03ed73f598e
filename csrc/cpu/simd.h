// Vectors of floats at the width of the instruction set that this file is compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace fastsess {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE2 and NEON
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index pad_to_lanes(Index n) { return ceil_div(n, kLanes) * kLanes; }

inline Vec splat(float value) { return value - Vec{}; }
inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
inline Vec maximum(Vec a, Vec b) { return a > b ? a : b; }  // b where either is NaN
inline Vec minimum(Vec a, Vec b) { return a < b ? a : b; }

inline Ints get_lane_indices() {
  Ints indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Bit i is set where lane i of a comparison is true.
inline uint32_t to_bitmask(Ints comparison) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)comparison);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)comparison);
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)comparison);
#else
  const Ints weighted = comparison & Ints{1, 2, 4, 8};
  return weighted[0] | weighted[1] | weighted[2] | weighted[3];
#endif
}

// Load and store policies. MaskedLanes accesses the first `count` lanes and loads zeros into the others.
struct FullLanes {
  Vec load(const float* from) const { return fastsess::load(from); }
  void store(float* to, Vec value) const { fastsess::store(to, value); }
};

struct MaskedLanes {
  int count;
#if defined(__AVX512F__)
  __mmask16 mask() const { return (1u << count) - 1; }
  Vec load(const float* from) const { return _mm512_maskz_loadu_ps(mask(), from); }
  void store(float* to, Vec value) const { _mm512_mask_storeu_ps(to, mask(), value); }
#elif defined(__AVX2__)
  __m256i mask() const { return (__m256i)(get_lane_indices() < count); }
  Vec load(const float* from) const { return _mm256_maskload_ps(from, mask()); }
  void store(float* to, Vec value) const { _mm256_maskstore_ps(to, mask(), value); }
#else
  Vec load(const float* from) const {
    return Vec{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
  }
  void store(float* to, Vec value) const {
    for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
  }
#endif
};

// Calls body(i, lanes) for i = 0, kLanes, ... below n.
template <class Body>
inline void for_lanes(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, FullLanes{});
  if (n % kLanes) body(i, MaskedLanes{int(n - i)});
}

// Interleaves the lanes of a and b, starting at lane First of each.
template <int First, int... Lane>
inline Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}
inline Vec zip_low(Vec a, Vec b) { return zip<0>(a, b, std::make_integer_sequence<int, kLanes>{}); }
inline Vec zip_high(Vec a, Vec b) { return zip<kLanes / 2>(a, b, std::make_integer_sequence<int, kLanes>{}); }

// Each round of zips rotates the bits of (row, lane) by one, so log2(kLanes) rounds swap the two.
__attribute__((always_inline)) inline void transpose(Vec (&block)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip_low(block[i], block[i + kLanes / 2]);
      next[2 * i + 1] = zip_high(block[i], block[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = next[i];
  }
}

template <class Combine>
inline float reduce(Vec value, Combine combine) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) value = combine(zip_low(value, value), zip_high(value, value));
  return value[0];
}
inline float reduce_sum(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return a + b; });
}
inline float reduce_max(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return maximum(a, b); });
}

// e^x = power · (1 + expm1_remainder), with power a power of two. It is 0 below -87.7; x may be at most 88.
struct Exponential {
  Vec power, expm1_remainder;

  explicit Exponential(Vec x) {
    constexpr float kRoundingBias = 12582912.0f + 127;  // adding 1.5·2^23 leaves the biased exponent in the low bits
    x = maximum(splat(-88.0f), x);
    const Vec shifted = x * 1.44269504f + kRoundingBias, n = shifted - kRoundingBias;
    const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts; the first product is exact
    Vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    expm1_remainder = series * (r * r) + r;
    power = (Vec)((Ints)shifted << 23);
  }
};

inline Vec exp(Vec x) {
  const Exponential e(x);
  return e.power * e.expm1_remainder + e.power;
}

inline Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(minimum(splat(88.0f), -x))); }

inline Vec tanh(Vec x) {
  const Exponential e(minimum(splat(40.0f), x + x));
  const Vec expm1 = e.power * e.expm1_remainder + (e.power - 1.0f);  // keeps its precision near 0
  return expm1 / (expm1 + 2.0f);
}

}  // namespace fastsess
