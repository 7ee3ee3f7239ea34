// AVX-VNNI: AVX2's vectors, with sums in 32 bits.
#pragma once

#include "../avx2/vector.h"

constexpr int kTileRows = 6, kPanelVectors = 2, kQueryVectors = 3, kKeyRows = 4;
constexpr int kZeroPoint = 128, kActivationRange = 127;
constexpr bool kShortSums = false;

inline Ints dot(Ints sums, Ints activations, Ints weights) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)activations, (__m256i)weights);
}

inline Ints widen(Ints sums) { return sums; }
