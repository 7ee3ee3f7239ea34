// One query's attention over one head of a slot, read in place and only as far as it is filled.
#pragma once

#include "simd.h"

namespace slot_attention {

constexpr int kHeadDim = 64, kVectors = kHeadDim / 8;
constexpr int kAhead = 16 * kHeadDim;  // Elements to prefetch ahead.

template <class T>
void head(const float* query, const T* keys, const T* values, int64_t length, float* out) {
  thread_local Scratch memory;
  const int64_t padded = ceil_div(length, 16) * 16;
  float* scores = memory.get<float>(padded);
  Floats q[kVectors], sums[kVectors] = {};
  UNROLL for (int v = 0; v < kVectors; ++v) q[v] = load(query + 8 * v) * splat(kLog2E / 8);
  for (int64_t i = 0; i < length; ++i, keys += kHeadDim) {
    __builtin_prefetch(keys + kAhead), __builtin_prefetch(keys + kAhead + 32);
    Floats dot[2] = {};
    UNROLL for (int v = 0; v < kVectors; ++v) dot[v % 2] = fma(q[v], load(keys + 8 * v), dot[v % 2]);
    scores[i] = sum_of(dot[0] + dot[1]);
  }
  std::fill(scores + length, scores + padded, -INFINITY);
  float total = exponentiate<7>(scores, padded);
  for (int64_t i = 0; i < length; ++i, values += kHeadDim) {
    __builtin_prefetch(values + kAhead), __builtin_prefetch(values + kAhead + 32);
    UNROLL for (int v = 0; v < kVectors; ++v)
      sums[v] = fma(splat(scores[i]), load(values + 8 * v), sums[v]);
  }
  UNROLL for (int v = 0; v < kVectors; ++v) store(out + 8 * v, sums[v] / splat(total));
}

}  // namespace slot_attention
