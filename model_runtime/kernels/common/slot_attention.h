// One query's attention over one head of a slot, read in place and only as far as it is filled.
#pragma once

#include "simd.h"

namespace slot_attention {

// One position's key or value in the KV cache.
template <class T, int head_dim>
struct Entry {
  static constexpr int kVectors = head_dim / kLanes;
  T data[head_dim];

  float scale() const { return 1; }
  void set(const float* x) {
    UNROLL for (int i = 0; i < head_dim; i += kLanes) store(data + i, load(x + i));
  }
};

template <int head_dim>
struct Entry<int8_t, head_dim> {
  static constexpr int kVectors = head_dim / kLanes;
  int8_t data[head_dim];
  float unit;

  float scale() const { return unit; }
  void set(const float* from) {
    const auto x = load_block<head_dim>(from);
    Floats top = splat(1e-20f);
    UNROLL for (Floats v : x) top = max(top, abs(v));
    unit = max_of(top) / 127;
    store_quantized<0>(data, x, 1 / unit);
  }
};

// Replaces scores, in base 2, by their weights, and returns the sum.
inline float exponentiate(float* scores, int64_t count) {
  std::fill_n(scores + count, kLanes, -INFINITY);
  Floats top = load(scores), total = {};
  for (int64_t i = kLanes; i < count; i += kLanes) top = max(top, load(scores + i));
  const float shift = max_of(top);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exp2<7>(load(scores + i) - shift);
    store(scores + i, weights);
    total += weights;
  }
  return sum_of(total);
}

// Calls `visit` with the index of every entry, in an order that reads them as kStreams streams.
template <class E, class Visit>
INLINE void for_each_entry(const E* entries, int64_t length, const Visit& visit) {
  const int64_t stride = ceil_div(length, kStreams);
  for (int64_t first = 0; first < stride; ++first)
    for (int64_t i = first; i < length; i += stride) {
      UNROLL for (int line = 0; line + 4 < (int)sizeof(E); line += 64)
        __builtin_prefetch((const char*)(entries + i) + 1024 + line);
      visit(i);
    }
}

template <class E>
void head(const float* query, const E* keys, const E* values, int64_t length, float* out) {
  thread_local Scratch memory;
  float* scores = memory.get<float>(length + kLanes);
  Floats q[E::kVectors], sums[E::kVectors] = {};
  const float factor = kLog2E / std::sqrt(float(E::kVectors * kLanes));
  UNROLL for (int v = 0; v < E::kVectors; ++v) q[v] = load(query + v * kLanes) * factor;
  for_each_entry(keys, length, [&](int64_t i) {
    Floats products[2] = {};
    UNROLL for (int v = 0; v < E::kVectors; ++v)
      products[v % 2] = fma(q[v], load(keys[i].data + v * kLanes), products[v % 2]);
    scores[i] = sum_of(products[0] + products[1]) * keys[i].scale();
  });
  const float total = exponentiate(scores, length);
  for_each_entry(values, length, [&](int64_t i) {
    const Floats weight = splat(scores[i] * values[i].scale());
    UNROLL for (int v = 0; v < E::kVectors; ++v)
      sums[v] = fma(weight, load(values[i].data + v * kLanes), sums[v]);
  });
  UNROLL for (int v = 0; v < E::kVectors; ++v) store(out + v * kLanes, sums[v] / total);
}

}  // namespace slot_attention
