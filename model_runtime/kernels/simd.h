// What the kernels share: eight floats at a time, scratch memory, and a parallel loop.
#pragma once

#include <ATen/Parallel.h>
#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define UNROLL _Pragma("GCC unroll 16")

using Floats = __m256;
using Ints = __m256i;
using Half = uint16_t;

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Floats load(const float* p) { return _mm256_loadu_ps(p); }
inline Floats load(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
inline void store(float* p, Floats x) { _mm256_storeu_ps(p, x); }
inline void store(Half* p, Floats x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, 0)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats abs(Floats x) { return _mm256_andnot_ps(splat(-0.f), x); }
inline Ints to_ints(Floats x) { return _mm256_cvtps_epi32(x); }
inline Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }

inline Ints splat_word(const void* p) {
  int32_t word;
  std::memcpy(&word, p, 4);
  return _mm256_set1_epi32(word);
}

// Sixteen floats, rounded to int16 in their order.
inline Ints to_shorts(Floats a, Floats b) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(to_ints(a), to_ints(b)), 0xD8);
}

inline float sum_of(Floats x) {
  __m128 s = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  s += _mm_movehl_ps(s, s);
  return s[0] + s[1];
}

inline float max_of(Floats x) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return std::max(m[0], m[1]);
}

// 2 ** x for x below 127, by the Taylor series of its fraction: degree 4 is good to 6e-5, and
// degree 7 to float32's rounding.
template <int degree>
inline Floats exp2(Floats x) {
  constexpr float terms[] = {1.f,           0.693147181f,  0.240226507f,   0.0555041087f,
                             0.0096181291f, 0.0013333558f, 0.00015403530f, 0.000015252734f};
  x = max(splat(-100.f), x);  // Keeps products with the result clear of slow denormals.
  Ints whole = to_ints(x);
  Floats fraction = x - to_floats(whole), y = splat(terms[degree]);
  UNROLL for (int i = degree - 1; i >= 0; --i) y = fma(y, fraction, splat(terms[i]));
  return (Floats)_mm256_add_epi32((Ints)y, _mm256_slli_epi32(whole, 23));
}

constexpr float kLog2E = 1.44269504f;

// Replaces scores, in base 2, by their weights, and returns the sum. `count` is a multiple of 16.
template <int degree>
inline float exponentiate(float* scores, int64_t count) {
  Floats top[2] = {load(scores), load(scores + 8)}, total[2] = {};
  for (int64_t i = 0; i < count; i += 16)
    UNROLL for (int v = 0; v < 2; ++v) top[v] = max(top[v], load(scores + i + 8 * v));
  Floats shift = splat(max_of(max(top[0], top[1])));
  for (int64_t i = 0; i < count; i += 16) UNROLL for (int v = 0; v < 2; ++v) {
      Floats weight = exp2<degree>(load(scores + i + 8 * v) - shift);
      store(scores + i + 8 * v, weight);
      total[v] += weight;
    }
  return sum_of(total[0] + total[1]);
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Memory that a thread keeps between calls, aligned to a cache line.
struct Scratch {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines;

  template <class T>
  T* get(int64_t count) {
    lines.resize(std::max<size_t>(lines.size(), ceil_div(count * sizeof(T), 64)));
    return (T*)lines.data();
  }
};

// Threads take tasks as they come free, so one that shares its core holds up no other.
template <class Task>
void for_each_task(int64_t count, const Task& task) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, count, 1, [&](int64_t, int64_t) {
    for (int64_t i; (i = next++) < count;) task(i);
  });
}
