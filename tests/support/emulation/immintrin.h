// Stands in for the compiler's header, so that AVX-512 and AVX-VNNI kernels run with AVX2 alone.
// SIMDe gives the integer products. The rest, some of which Debian's SIMDe lacks, is AVX2 twice.
#include_next <immintrin.h>

#ifndef EMULATED_INTRINSICS
#define EMULATED_INTRINSICS

#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/sqrt.h>

#include <algorithm>
#include <bit>

template <class T>
struct Halves {
  T low, high;
};

template <class Whole, class T>
Whole join(T low, T high) {
  return std::bit_cast<Whole>(Halves<T>{low, high});
}

inline Halves<__m256> split(__m512 x) { return std::bit_cast<Halves<__m256>>(x); }

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_cvtsepi32_epi8 simde_mm512_cvtsepi32_epi8
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_sqrt_ps simde_mm512_sqrt_ps
#define _mm512_cvtepi32_ps(x) __builtin_convertvector((__v16si)(x), __m512)
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector((__v16qs)(x), __v16si)
#define _mm512_cvtps_epi32(x) \
  join<__m512i>(_mm256_cvtps_epi32(split(x).low), _mm256_cvtps_epi32(split(x).high))
#define _mm512_cvtph_ps(x)                                 \
  join<__m512>(_mm256_cvtph_ps(_mm256_castsi256_si128(x)), \
               _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode) \
  join<__m256i>(_mm256_cvtps_ph(split(x).low, mode), _mm256_cvtps_ph(split(x).high, mode))
#define _mm512_reduce_add_ps(x) fold(x, [](float a, float b) { return a + b; })
#define _mm512_reduce_max_ps(x) fold(x, [](float a, float b) { return std::max(a, b); })

inline float fold(__m512 x, float (*combine)(float, float)) {
  for (int width = 8; width; width /= 2)
    for (int i = 0; i < width; ++i) x[i] = combine(x[i], x[i + width]);
  return x[0];
}

#endif
