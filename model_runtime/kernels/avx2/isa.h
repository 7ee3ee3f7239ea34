// AVX2: sums in 16 bits, and so 7-bit activations.
//
// Its int8 product takes two multiplications for 32 bytes: one to make 16-bit pairs, and one to
// widen them. Here the pairs are added in 16 bits over a block of 64 inputs, and widened once,
// which nearly halves the multiplications. The sums are still exact. Each half of a lane takes 32
// of the block's products, and the scales keep those 32 activations, as a vector, no longer than
// 136, and the weights no longer than 240. By Cauchy-Schwarz the sum is within 136 * 240 < 2 ** 15.
// What wraps around on the way, because of the zero point, cancels.
#pragma once

#include "vector.h"

constexpr int kTileRows = 6, kPanelVectors = 2, kQueryVectors = 2, kKeyRows = 4;
constexpr int kZeroPoint = 64, kActivationRange = 63;
constexpr bool kShortSums = true;

inline Ints dot(Ints sums, Ints activations, Ints weights) {
  __m256i pairs = _mm256_maddubs_epi16((__m256i)activations, (__m256i)weights);
  sums = (Ints)_mm256_add_epi16((__m256i)sums, pairs);
  asm("" : "+x"(sums));  // Or the compiler regroups the sums, and spills.
  return sums;
}

inline Ints widen(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}
