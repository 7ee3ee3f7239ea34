// The encoder's attention, with both products in 16-bit integers: AVX2 multiplies twice as many
// of those as floats, and 13 bits are far finer than the int8 layers around them.
#pragma once

#include "simd.h"

namespace window_attention {

constexpr int kHeadDim = 64, kTileRows = 6;
// No sum leaves 32 bits: 64 * kRange ** 2 < 2 ** 31, and kWeightTotal * kRange < 2 ** 31.
constexpr float kRange = 4000, kWeightTotal = 1 << 19;

// One head of a [positions, heads, kHeadDim] tensor.
struct Rows {
  const float* data;
  int64_t count, stride;
  const float* operator[](int64_t i) const { return data + i * stride; }
};

// Returns the row's scale.
inline float quantize(const float* row, Ints* out) {
  Floats top = {};
  UNROLL for (int i = 0; i < kHeadDim; i += 8) top = max(top, abs(load(row + i)));
  float scale = std::max(max_of(top) / kRange, 1e-15f);
  UNROLL for (int i = 0; i < kHeadDim; i += 16)
    out[i / 16] = to_shorts(load(row + i) * splat(1 / scale), load(row + i + 8) * splat(1 / scale));
  return scale;
}

// kTileRows rows of `a` times 16 columns of `b`, which is [pairs, 16 columns, 2].
template <class Finish>
inline void tile(const int16_t* a, int64_t stride, const Ints* b, int64_t pairs, Finish finish) {
  Ints sums[kTileRows][2] = {};
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < pairs; ++i) {
    Ints columns[2] = {b[2 * i], b[2 * i + 1]};
    UNROLL for (int r = 0; r < kTileRows; ++r) {
      Ints pair = splat_word(a + r * stride + 2 * i);
      UNROLL for (int v = 0; v < 2; ++v) {
        sums[r][v] = _mm256_add_epi32(sums[r][v], _mm256_madd_epi16(pair, columns[v]));
        asm volatile("" : "+x"(sums[r][v]));  // Or the compiler regroups the sums, and spills.
      }
    }
  }
  UNROLL for (int r = 0; r < kTileRows; ++r)
    UNROLL for (int v = 0; v < 2; ++v) finish(r, 8 * v, to_floats(sums[r][v]));
}

// To [padded / 16, 32 pairs, 16 keys], with a scale for each key.
inline void pack_keys(Rows keys, int64_t padded, int32_t* packed, float* scales) {
  for (int64_t i = 0; i < padded; ++i) {
    Ints row[4] = {};
    scales[i] = i < keys.count ? quantize(keys[i], row) : 0;
    for (int pair = 0; pair < 32; ++pair)
      std::memcpy(packed + (i / 16 * 32 + pair) * 16 + i % 16, (char*)row + 4 * pair, 4);
  }
}

// To [4, padded / 2 pairs, 16 columns], with a scale for each column.
inline void pack_values(Rows values, int64_t padded, Ints* packed, Floats* scales) {
  Floats inverse[8];
  UNROLL for (int v = 0; v < 8; ++v) scales[v] = splat(1e-15f);
  for (int64_t i = 0; i < values.count; ++i)
    UNROLL for (int v = 0; v < 8; ++v) scales[v] = max(scales[v], abs(load(values[i] + 8 * v)));
  UNROLL for (int v = 0; v < 8; ++v) scales[v] /= kRange, inverse[v] = 1 / scales[v];
  auto get = [&](int64_t i, int v) {
    return i < values.count ? to_ints(load(values[i] + 8 * v) * inverse[v]) : Ints{};
  };
  for (int64_t i = 0; i < padded; i += 2) UNROLL for (int v = 0; v < 8; ++v)
    packed[v / 2 * padded + i + v % 2] =
        _mm256_blend_epi16(get(i, v), _mm256_slli_epi32(get(i + 1, v), 16), 0xAA);
}

inline void head(Rows queries, Rows keys, Rows values, float* out, int64_t out_stride) {
  thread_local Scratch memory[5];
  const int64_t padded = ceil_div(keys.count, 16) * 16;
  Ints *packed_keys = memory[0].get<Ints>(4 * padded), *packed_values = memory[1].get<Ints>(4 * padded);
  float *key_scales = memory[2].get<float>(padded), *scores = memory[3].get<float>(kTileRows * padded);
  int16_t* weights = memory[4].get<int16_t>(kTileRows * padded);
  Floats value_scales[8];
  pack_keys(keys, padded, (int32_t*)packed_keys, key_scales);
  pack_values(values, padded, packed_values, value_scales);

  for (int64_t first = 0; first < queries.count; first += kTileRows) {
    Ints query[kTileRows][4];
    float scales[kTileRows];
    for (int r = 0; r < kTileRows; ++r)  // The last tile repeats its last row.
      scales[r] = quantize(queries[std::min(first + r, queries.count - 1)], query[r]) * kLog2E / 8;
    for (int64_t i = 0; i < padded; i += 16)
      tile((int16_t*)query, kHeadDim, packed_keys + 4 * i, 32, [&](int r, int c, Floats sums) {
        store(scores + r * padded + i + c, sums * load(key_scales + i + c) * splat(scales[r]));
      });
    for (int r = 0; r < kTileRows; ++r) {
      float* row = scores + r * padded;
      std::fill(row + keys.count, row + padded, -INFINITY);
      float total = exponentiate<4>(row, padded), unit = std::min(32767.f, kWeightTotal / total);
      for (int64_t i = 0; i < padded; i += 16)
        *(Ints*)(weights + r * padded + i) = to_shorts(load(row + i) * unit, load(row + i + 8) * unit);
      scales[r] = 1 / (total * unit);
    }
    for (int i = 0; i < kHeadDim; i += 16)
      tile(weights, padded, packed_values + i / 16 * padded, padded / 2, [&](int r, int c, Floats sums) {
        if (first + r < queries.count)
          store(out + (first + r) * out_stride + i + c, sums * value_scales[(i + c) / 8] * scales[r]);
      });
  }
}

}  // namespace window_attention
