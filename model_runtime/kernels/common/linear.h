// activation(norm(x) @ weight.T + bias) + residual, in 8-bit integers.
//
// Weights have a scale for each output. Each row has its own scale for each block of inputs, so an
// outlier blurs only 63 neighbours, and no row depends on another.
#pragma once

#include "simd.h"

namespace linear {

constexpr int kPanel = kPanelVectors * kLanes;  // outputs
// A panel's block: the sums to start from, which cancel the zero point, and then its steps.
constexpr int kBlockVectors = (1 + kSteps) * kPanelVectors;
constexpr int kChunkTiles = 16;  // The most that share one pass over the weights.

enum class Activation : int64_t { none, gelu, relu, silu };

struct Input {
  const float* x;
  int64_t rows, width, stride;
  const float *norm_weight, *norm_bias;
  float eps;

  int64_t blocks() const { return ceil_div(width, kBlock); }

  // A row after its norm, and padded with zeros to whole blocks.
  const float* read(int64_t index) const {
    const float* from = x + index * stride;
    if (!norm_weight && width % kBlock == 0) return from;
    thread_local Scratch memory;
    float* row = memory.get<float>(blocks() * kBlock);
    std::fill(row + width, row + blocks() * kBlock, 0.f);
    if (!norm_weight) return std::copy_n(from, width, row), row;
    Floats total = {}, squares = {};
    for (int64_t i = 0; i < width; i += kLanes) total += load(from + i, width - i);
    const float mean = sum_of(total) / width;
    for (int64_t i = 0; i < width; i += kLanes) {
      store(row + i, load(from + i, width - i) - mean, width - i);
      squares = fma(load(row + i), load(row + i), squares);
    }
    const float inverse = 1 / std::sqrt(sum_of(squares) / width + eps);
    for (int64_t i = 0; i < width; i += kLanes)
      store(row + i, fma(load(row + i) * inverse, load(norm_weight + i, width - i),
                         load(norm_bias + i, width - i)));
    return row;
  }
};

// Stage by stage, since the whole chain of one vector is too long for a processor to overlap.
template <int most>
INLINE void activate(Activation activation, Floats (&x)[most], int count) {
  if (activation == Activation::none) return;
  if (activation == Activation::relu) {
    for (int i = 0; i < count; ++i) x[i] = max(Floats{}, x[i]);
    return;
  }
  // x / (1 + 2 ** power). With an odd polynomial as the power, that is within 3e-5 of GELU.
  Floats power[most];
  if (activation == Activation::silu)
    for (int i = 0; i < count; ++i) power[i] = min(splat(60), x[i] * -kLog2E);
  else
    for (int i = 0; i < count; ++i) {
      Floats bounded = min(splat(7), max(splat(-7), x[i])), square = bounded * bounded;
      Floats even = fma(square, splat(0.00101426f), splat(-0.10677574f));
      power[i] = bounded * fma(square, even, splat(-2.30112135f));
    }
  for (int i = 0; i < count; ++i) power[i] = exp2<4>(power[i]);
  for (int i = 0; i < count; ++i) x[i] /= 1 + power[i];
}

// The products of up to kTileRows rows with one panel.
using Totals = Floats[kTileRows * kPanelVectors];

struct Output {
  float* y;
  int64_t width;
  const float *bias, *residual;
  int64_t residual_stride;
  Activation activation;

  void prefetch(int64_t row, int rows, int64_t column) const {
    for (int64_t r = row; r < row + rows; ++r) UNROLL for (int i = 0; i < kPanel; i += 16) {
      __builtin_prefetch(y + r * width + column + i, 1);
      if (residual) __builtin_prefetch(residual + r * residual_stride + column + i);
    }
  }

  // Adds the bias to totals * scales, and writes them after the activation and the residual.
  INLINE void write(int64_t row, int rows, int64_t column, Totals& totals,
                    const float* scales) const {
    if (width - column >= kPanel) return write(row, rows, column, totals, scales, kPanel);
    write(row, rows, column, totals, scales, width - column);
  }

 private:
  INLINE void write(int64_t row, int rows, int64_t column, Totals& totals, const float* scales,
                    int count) const {
    for (int v = 0, i = 0; i < count; ++v, i += kLanes) {
      const Floats scale = load(scales + i), shift = load(bias + column + i, count - i);
      for (int r = 0; r < rows; ++r)
        totals[r * kPanelVectors + v] = fma(totals[r * kPanelVectors + v], scale, shift);
    }
    activate(activation, totals, rows * kPanelVectors);
    for (int64_t r = 0; r < rows; ++r)
      _Pragma("GCC unroll 4") for (int v = 0, i = 0; i < count; ++v, i += kLanes) {
        Floats result = totals[r * kPanelVectors + v];
        if (residual)
          result += load(residual + (row + r) * residual_stride + column + i, count - i);
        store(y + (row + r) * width + column + i, result, count - i);
      }
  }
};

// Quantises the weights of one output into its lane of a panel, and returns their scale.
inline float pack_output(const float* weights, int64_t blocks, int32_t* lane) {
  float scale = 1e-30f;
  for (int64_t b = 0; b < blocks; ++b)
    scale = std::max(scale, scale_of(load_block(weights + b * kBlock), 127, kWeightNorm));
  for (int64_t b = 0; b < blocks; ++b, lane += (1 + kSteps) * kPanel) {
    int8_t bytes[kSteps][4];
    store_quantized<0>(bytes[0], load_block(weights + b * kBlock), 1 / scale);
    int32_t sums[2] = {};
    for (int step = 0; step < kSteps; ++step) {
      std::memcpy(lane + (1 + step) * kPanel, bytes[step], 4);
      UNROLL for (int i = 0; i < 4; ++i) sums[i / 2] -= kZeroPoint * bytes[step][i];
    }
    *lane = kShortSums ? (uint16_t)sums[0] | (uint32_t)sums[1] << 16 : sums[0] + sums[1];
  }
  return scale;
}

// Up to kTileRows rows of one block.
struct alignas(32) Quantized {
  int8_t bytes[kTileRows][kBlock];
  float scales[kTileRows];
};

// Multiplies rows with one panel. Meanwhile it prefetches `lines` from `ahead` for each block.
template <int rows>
void tile(const Quantized* x, const Ints* weights, int64_t blocks, const char* ahead, int64_t lines,
          Totals& out) {
  Floats totals[rows][kPanelVectors] = {};
  for (const Quantized* end = x + blocks; x < end; ++x, weights += kBlockVectors) {
    for (int64_t i = 0; i < lines; ++i, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    Ints sums[rows][kPanelVectors];
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = weights[v];
    multiply<true>(sums, x->bytes[0], kBlock, 4, weights + kPanelVectors);
    UNROLL for (int r = 0; r < rows; ++r) UNROLL for (int v = 0; v < kPanelVectors; ++v)
      totals[r][v] = fma(to_floats(widen(sums[r][v])), splat(x->scales[r]), totals[r][v]);
  }
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int v = 0; v < kPanelVectors; ++v) out[r * kPanelVectors + v] = totals[r][v];
}

struct Problem {
  Input in;
  const Ints* weights;  // [panels, blocks, kBlockVectors]
  const float* scales;  // [panels, kPanel]
  Output out;
};

// Quantises a row into its place in [tiles, blocks].
inline void quantize(const Input& in, int64_t r, Quantized* tiles) {
  const float* row = in.read(r);
  Quantized* to = tiles + r / kTileRows * in.blocks();
  const int within = r % kTileRows;
  for (int64_t b = 0; b < in.blocks(); ++b, row += kBlock)
    to[b].scales[within] = quantize_block(load_block(row), to[b].bytes[within]);
}

inline void chunk(const Problem& p, const Quantized* quantized, Range tiles, Range panels) {
  constexpr decltype(&tile<1>) kernels[kTileRows] = {tile<1>, tile<2>, tile<3>,
                                                     tile<4>, tile<5>, tile<6>};
  const Output out = p.out;
  const int64_t blocks = p.in.blocks();
  // The tiles of one panel share the fetching of the next.
  const int64_t lines = ceil_div(kBlockVectors * sizeof(Ints), 64 * (tiles.end - tiles.begin));
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const Ints* weights = p.weights + panel * blocks * kBlockVectors;
    const char* next = (const char*)(weights + blocks * kBlockVectors);
    for (int64_t t = tiles.begin; t < tiles.end; ++t, next += blocks * lines * 64) {
      const int64_t row = t * kTileRows, column = panel * kPanel;
      const int count = std::min<int64_t>(kTileRows, p.in.rows - row);
      Totals totals;
      out.prefetch(row, count, column);
      kernels[count - 1](quantized + t * blocks, weights, blocks, next, lines, totals);
      out.write(row, count, column, totals, p.scales + column);
    }
  }
}

inline void run(const Problem& p) {
  const int64_t tiles = ceil_div(p.in.rows, kTileRows), panels = ceil_div(p.out.width, kPanel);
  if (!tiles) return;
  thread_local Scratch memory;
  Quantized* quantized = memory.get<Quantized>(tiles * p.in.blocks());
  for_each_row(p.in.rows, [&](int64_t r) { quantize(p.in, r, quantized); });
  // A chunk of few rows is bound by memory, and streams its weights best in long parts.
  const int64_t chunks = ceil_div(tiles, kChunkTiles), each = chunks == 1 ? 2 : 8;
  const int64_t parts = std::min(ceil_div(each * num_threads(), chunks), ceil_div(p.out.width, 64));
  for_each_task(chunks * parts, [&](int64_t task) {
    chunk(p, quantized, share(tiles, task / parts, chunks), share(panels, task % parts, parts));
  });
}

}  // namespace linear
