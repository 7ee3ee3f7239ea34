// AVX-512 with VNNI: 32 registers of 512 bits, and sums in 32 bits.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <initializer_list>

constexpr int kLanes = 16;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Half = uint16_t;

inline Floats load(const Half* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
inline Floats load(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
}
inline void store(Half* p, Floats x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, 0)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
inline float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
inline float max_of(Floats x) { return _mm512_reduce_max_ps(x); }

inline void store_bytes(int8_t* p, Floats a, Floats b, int offset) {
  for (Floats x : {a, b}) {
    __m128i bytes = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x));
    _mm_storeu_si128((__m128i*)p, _mm_add_epi8(bytes, _mm_set1_epi8(offset)));
    p += kLanes;
  }
}

constexpr int kTileRows = 6, kPanelVectors = 4, kQueryVectors = 3, kKeyRows = 8;
constexpr int kZeroPoint = 128, kActivationRange = 127;
constexpr bool kShortSums = false;

inline Ints dot(Ints sums, Ints activations, Ints weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)activations, (__m512i)weights);
}

inline Ints widen(Ints sums) { return sums; }
