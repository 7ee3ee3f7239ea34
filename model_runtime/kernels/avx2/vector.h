// 256-bit vectors, for AVX2 and AVX-VNNI.
#pragma once

#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Half = uint16_t;

inline Floats load(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
inline Floats load(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p)));
}
inline void store(Half* p, Floats x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, 0)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }

inline float sum_of(Floats x) {
  __m128 s = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  s += _mm_movehl_ps(s, s);
  return s[0] + s[1];
}

inline float max_of(Floats x) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return _mm_max_ss(m, _mm_movehdup_ps(m))[0];
}

inline void store_bytes(int8_t* p, Floats a, Floats b, int offset) {
  __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  _mm_storeu_si128((__m128i*)p,
                   _mm_add_epi8(_mm_shuffle_epi32(bytes, 0xD8), _mm_set1_epi8(offset)));
}
