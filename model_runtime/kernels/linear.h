// gelu(norm(x) @ weight.T + bias) + residual, with 8-bit weights and 7-bit activations.
//
// AVX2's int8 product takes two multiplications for 32 bytes: one to make 16-bit pairs, and one
// to widen them. This kernel adds the pairs in 16 bits over a block of 64 inputs, and widens once,
// which nearly halves the multiplications. The sums are still exact:
//  - A 16-bit lane takes 32 of the block's products. The scales keep the lane's activations, as a
//    vector, no longer than 136, and its weights no longer than 240. By Cauchy-Schwarz the sum is
//    within 136 * 240 < 2 ** 15.
//  - Activations are stored with 64 added, since the instruction wants them unsigned. The lane
//    starts from -64 * (the sum of its weights), and what wraps around on the way cancels.
// Each row has its own scale for each block, so an outlier blurs only 63 neighbours.
#pragma once

#include "simd.h"

namespace linear {

constexpr int kBlock = 64, kPanel = 16, kTileRows = 6, kChunkRows = 10 * kTileRows;
constexpr int kBlockVectors = 2 * 17;      // A panel's starts, then 16 steps of 4 inputs.
constexpr float kLaneNorm = 136 - 2.83f;  // Less the most that rounding adds.

struct Problem {
  const float* x;
  int64_t rows, inputs, outputs, row_stride;
  const Ints* packed;
  const float *scale, *bias, *norm_weight, *norm_bias, *residual;
  float eps;
  bool gelu;
  float* y;

  int64_t blocks() const { return ceil_div(inputs, kBlock); }
};

inline void normalize(const Problem& p, float* row) {
  Floats total = {}, squares = {};
  for (int64_t i = 0; i < p.inputs; i += 8) total += load(row + i);
  Floats mean = splat(sum_of(total) / p.inputs);
  for (int64_t i = 0; i < p.inputs; i += 8)
    squares = fma(load(row + i) - mean, load(row + i) - mean, squares);
  Floats inverse = splat(1 / std::sqrt(sum_of(squares) / p.inputs + p.eps));
  for (int64_t i = 0; i < p.inputs; i += 8)
    store(row + i,
          fma((load(row + i) - mean) * inverse, load(p.norm_weight + i), load(p.norm_bias + i)));
}

// Returns the block's scale.
inline float quantize(const float* block, uint8_t* out) {
  Floats x[8], top = {}, squares = {};
  UNROLL for (int v = 0; v < 8; ++v) {
    x[v] = load(block + 8 * v);
    top = max(top, abs(x[v]));
    squares = fma(x[v], x[v], squares);
  }
  // Inputs 0 and 1 of every four go to one lane, 2 and 3 to the other.
  __m128 s = _mm256_castps256_ps128(squares) + _mm256_extractf128_ps(squares, 1);
  float longest = std::sqrt(std::max(s[0] + s[1], s[2] + s[3]));
  float scale = std::max({max_of(top) / 63, longest / kLaneNorm, 1e-20f});
  UNROLL for (int v = 0; v < 8; ++v) x[v] = fma(x[v], splat(1 / scale), splat(64));
  UNROLL for (int v = 0; v < 8; v += 4) {
    Ints bytes = _mm256_packus_epi16(to_shorts(x[v], x[v + 1]), to_shorts(x[v + 2], x[v + 3]));
    _mm256_store_si256((Ints*)(out + 8 * v), _mm256_permute4x64_epi64(bytes, 0xD8));
  }
  return scale;
}

// x * sigmoid(an odd polynomial), within 3e-5 of the exact GELU.
inline Floats gelu(Floats x) {
  Floats bounded = _mm256_min_ps(splat(7), max(splat(-7), x)), square = bounded * bounded;
  Floats odd = bounded * fma(square, fma(square, splat(0.00101426f), splat(-0.10677574f)),
                             splat(-2.30112135f));
  return x / (splat(1) + exp2<4>(odd));
}

// `bytes` is [blocks, kTileRows, kBlock] and `scales` is [blocks, kTileRows].
template <int rows>
void tile(const Problem& p, const uint8_t* bytes, const float* scales, int64_t row, int64_t panel) {
  const int64_t blocks = p.blocks();
  const Ints* weights = p.packed + panel * blocks * kBlockVectors;
  Floats totals[rows][2] = {};
  for (int64_t b = 0; b < blocks; ++b) {
    Ints lanes[rows][2];
    UNROLL for (int r = 0; r < rows; ++r) lanes[r][0] = weights[0], lanes[r][1] = weights[1];
    UNROLL for (int step = 0; step < 16; ++step) {
      Ints w[2] = {weights[2 * step + 2], weights[2 * step + 3]};
      __builtin_prefetch(weights + 2 * step + 64);
      UNROLL for (int r = 0; r < rows; ++r) {
        Ints a = splat_word(bytes + r * kBlock + 4 * step);
        UNROLL for (int v = 0; v < 2; ++v) {
          lanes[r][v] = _mm256_add_epi16(lanes[r][v], _mm256_maddubs_epi16(a, w[v]));
          asm volatile("" : "+x"(lanes[r][v]));  // Or the compiler regroups the sums, and spills.
        }
      }
    }
    UNROLL for (int r = 0; r < rows; ++r) UNROLL for (int v = 0; v < 2; ++v) {
      Floats sums = to_floats(_mm256_madd_epi16(lanes[r][v], _mm256_set1_epi16(1)));
      totals[r][v] = fma(sums, splat(scales[r]), totals[r][v]);
    }
    weights += kBlockVectors, bytes += kTileRows * kBlock, scales += kTileRows;
  }
  for (int64_t v = 0, column = panel * kPanel; v < 2 && column < p.outputs; ++v, column += 8)
    UNROLL for (int r = 0; r < rows; ++r) {
      int64_t at = (row + r) * p.outputs + column;
      Floats y = fma(totals[r][v], load(p.scale + column), load(p.bias + column));
      if (p.gelu) y = gelu(y);
      store(p.y + at, p.residual ? y + load(p.residual + at) : y);
    }
}

inline void chunk(const Problem& p, int64_t first, int64_t rows, int64_t begin, int64_t end) {
  thread_local Scratch row_memory, byte_memory, scale_memory;
  const int64_t blocks = p.blocks();
  float* row = row_memory.get<float>(blocks * kBlock);
  uint8_t* bytes = byte_memory.get<uint8_t>(kChunkRows * blocks * kBlock);
  float* scales = scale_memory.get<float>(kChunkRows * blocks);
  std::fill(row + p.inputs, row + blocks * kBlock, 0.f);
  for (int64_t r = 0; r < rows; ++r) {
    std::copy_n(p.x + (first + r) * p.row_stride, p.inputs, row);
    if (p.norm_weight) normalize(p, row);
    for (int64_t b = 0; b < blocks; ++b) {
      int64_t at = (r / kTileRows * blocks + b) * kTileRows + r % kTileRows;
      scales[at] = quantize(row + b * kBlock, bytes + at * kBlock);
    }
  }
  constexpr decltype(&tile<1>) tiles[] = {tile<1>, tile<2>, tile<3>, tile<4>, tile<5>, tile<6>};
  for (int64_t panel = begin; panel < end; ++panel)
    for (int64_t r = 0; r < rows; r += kTileRows)
      tiles[std::min<int64_t>(kTileRows, rows - r) - 1](p, bytes + r * blocks * kBlock,
                                                       scales + r * blocks, first + r, panel);
}

inline void run(const Problem& p) {
  // Many rows are split by rows. Few are split by outputs too, each part quantising for itself.
  const int64_t chunks = ceil_div(p.rows, kChunkRows), panels = ceil_div(p.outputs, kPanel);
  const int64_t parts = std::min(ceil_div(2 * at::get_num_threads(), chunks), ceil_div(panels, 8));
  for_each_task(chunks * parts, [&](int64_t task) {
    int64_t first = task / parts * kChunkRows, part = task % parts;
    chunk(p, first, std::min<int64_t>(kChunkRows, p.rows - first), panels * part / parts,
          panels * (part + 1) / parts);
  });
}

}  // namespace linear
