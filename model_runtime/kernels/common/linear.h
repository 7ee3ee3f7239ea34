// activation(norm(x) @ weight.T + bias) + residual, in 8-bit integers.
//
// Weights have a scale for each output. Each row has its own scale for each group of inputs, so an
// outlier blurs only its neighbours, and no row depends on another.
#pragma once

#include "simd.h"

namespace linear {

constexpr int kPanel = kPanelVectors * kLanes;  // outputs
// Short sums hold one block. Elsewhere, scaling every block would cost a fifth of the speed.
constexpr int kGroupBlocks = kShortSums ? 1 : 4;

// The int32 that one output's weights take. Each group has the sum to start from, which cancels
// the zero point, and then its blocks' steps.
inline int64_t words_of(int64_t blocks) { return ceil_div(blocks, kGroupBlocks) + blocks * kSteps; }
// A panel has its outputs' words side by side, and ends with their scales and their biases.
inline int64_t panel_words(int64_t blocks) { return words_of(blocks) + 2; }

enum class Activation : int64_t { none, gelu, relu, silu };

struct Input {
  const float* x;
  int64_t rows, width, stride;
  const float *norm_weight, *norm_bias;
  float eps;

  int64_t blocks() const { return ceil_div(width, kBlock); }
  int64_t groups() const { return ceil_div(blocks(), kGroupBlocks); }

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
  const float* residual;
  int64_t residual_stride;
  Activation activation;

  // Were this a call, GCC would drop it for having no effect.
  INLINE void prefetch(int64_t row, int64_t column) const {
    UNROLL for (int i = 0; i < kPanel; i += 16) {
      __builtin_prefetch(y + row * width + column + i, 0, 2);
      if (residual) __builtin_prefetch(residual + row * residual_stride + column + i, 0, 2);
    }
  }

  // Writes totals * scales + biases, after the activation and the residual.
  INLINE void write(int64_t row, int rows, int64_t column, Totals& totals, const float* scales,
                    const float* biases) const {
    if (width - column >= kPanel) return write(row, rows, column, totals, scales, biases, kPanel);
    write(row, rows, column, totals, scales, biases, width - column);
  }

 private:
  INLINE void write(int64_t row, int rows, int64_t column, Totals& totals, const float* scales,
                    const float* biases, int count) const {
    for (int v = 0, i = 0; i < count; ++v, i += kLanes) {
      const Floats scale = load(scales + i), shift = load(biases + i, count - i);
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

// Quantises the weights of one output into its lane of a panel.
inline void pack_output(const float* weights, int64_t blocks, float bias, int32_t* lane) {
  float scale = 1e-30f;
  for (int64_t b = 0; b < blocks; ++b)
    scale = std::max(scale, Spread().add(load_block(weights + b * kBlock)).scale(127, kWeightNorm));
  for (int64_t first = 0; first < blocks; first += kGroupBlocks) {
    int32_t *start = lane, sums[2] = {};
    lane += kPanel;
    for (int64_t b = first; b < std::min(blocks, first + kGroupBlocks); ++b) {
      int8_t bytes[kSteps][4];
      store_quantized<0>(bytes[0], load_block(weights + b * kBlock), 1 / scale);
      for (int step = 0; step < kSteps; ++step, lane += kPanel) {
        std::memcpy(lane, bytes[step], 4);
        UNROLL for (int i = 0; i < 4; ++i) sums[i / 2] -= kZeroPoint * bytes[step][i];
      }
    }
    *start = kShortSums ? (uint16_t)sums[0] | (uint32_t)sums[1] << 16 : sums[0] + sums[1];
  }
  std::memcpy(lane, &scale, 4);
  std::memcpy(lane + kPanel, &bias, 4);
}

// Up to kTileRows rows of one group.
struct alignas(32) Quantized {
  int8_t bytes[kGroupBlocks][kTileRows][kBlock];
  float scales[kTileRows];
};

// Quantises a row into its place in [tiles, groups].
inline void quantize(const Input& in, int64_t r, Quantized* tiles) {
  const float* row = in.read(r);
  Quantized* to = tiles + r / kTileRows * in.groups();
  const int within = r % kTileRows;
  for (int64_t left = in.blocks(); left > 0; left -= kGroupBlocks, ++to) {
    const int blocks = std::min<int64_t>(left, kGroupBlocks);
    Spread spread;
    for (int b = 0; b < blocks; ++b) spread.add(load_block(row + b * kBlock));
    const float factor = 1 / (to->scales[within] = spread.activation_scale());
    for (int b = 0; b < blocks; ++b, row += kBlock)
      store_quantized<kZeroPoint>(to->bytes[b][within], load_block(row), factor);
  }
}

// What a tile prefetches, a little in each turn: the next weights, and its own results' memory.
struct Ahead {
  static constexpr int kTurnBlocks = 64 / kPanel;
  const char* weights;
  int64_t stride, lines;  // between two streams, and of each in a turn
  const Output& out;
  int64_t column;
  Range rows;

  INLINE void prefetch(uint64_t block) const {
    if (block % kTurnBlocks) return;
    const char* from = weights + block / kTurnBlocks * lines * 64;
    for (const char* end = from + lines * 64; from < end; from += 64)
      UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(from + s * stride, 0, 2);
    const int64_t first = rows.begin + block;
    for (int64_t r = first; r < std::min(rows.end, first + kTurnBlocks); ++r)
      out.prefetch(r, column);
  }
};

// Adds the products of rows with some blocks of a panel to `totals`.
template <int rows>
void tile(const Quantized* x, const Ints* weights, int64_t blocks, const Ahead& ahead,
          Totals& totals) {
  for (int64_t first = 0; first < blocks; first += kGroupBlocks, ++x) {
    Ints sums[rows][kPanelVectors];
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = weights[v];
    weights += kPanelVectors;
    int b = 0;
    do {
      ahead.prefetch(first + b);
      multiply<true>(sums, x->bytes[b][0], kBlock, 4, weights);
      weights += kSteps * kPanelVectors;
    } while (++b < kGroupBlocks && first + b < blocks);
    asm volatile("" ::: "memory");  // Or the compiler copies the totals to the stack and back.
    UNROLL for (int r = 0; r < rows; ++r) {
      const Floats scale = splat(x->scales[r]);
      Floats* row = totals + r * kPanelVectors;
      UNROLL for (int v = 0; v < kPanelVectors; ++v)
        row[v] = fma(to_floats(widen(sums[r][v])), scale, row[v]);
    }
  }
}

struct Problem {
  Input in;
  const Ints* weights;  // [panels, panel_words(blocks), kPanelVectors]
  Output out;
};

// A chunk of tiles shares one reading of the weights, and a pass takes part of a long row. They
// are sized so that the chunk's rows, and two passes of a panel, stay in the L2 cache.
constexpr int kChunkTiles = 32, kPassBlocks = 20;
static_assert(kPassBlocks % kGroupBlocks == 0);

inline int64_t chunk_tiles(const Input& in) {
  return in.blocks() > 2 * kPassBlocks ? kChunkTiles / 2 : kChunkTiles;
}

inline void chunk(const Problem& p, const Quantized* quantized, Range tiles, Range panels) {
  constexpr decltype(&tile<1>) kernels[kTileRows] = {tile<1>, tile<2>, tile<3>,
                                                     tile<4>, tile<5>, tile<6>};
  const Output out = p.out;
  const int64_t all = p.in.blocks(), groups = p.in.groups();
  const Ints* weights = p.weights + panels.begin * panel_words(all) * kPanelVectors;
  Totals partial[kChunkTiles];
  for (int64_t column = panels.begin * kPanel; column < panels.end * kPanel; column += kPanel)
    for (int64_t first = 0; first < all; first += kPassBlocks) {
      const int64_t blocks = std::min<int64_t>(kPassBlocks, all - first);
      const bool last = first + blocks == all;
      const float* scales = (const float*)weights + words_of(blocks) * kPanel;  // if `last`
      const Ints* next = weights + (last ? panel_words(blocks) : words_of(blocks)) * kPanelVectors;
      // The tiles of one pass share the fetching of the next.
      const int64_t stream = ceil_div(panel_words(blocks) * 4 * kPanel, 64 * kStreams);
      const int64_t turns = ceil_div(blocks, Ahead::kTurnBlocks);
      const int64_t lines = ceil_div(stream, turns * tiles.size());
      Ahead ahead = {(const char*)next, 64 * stream, lines, out, column, {}};
      for (int64_t t = tiles.begin; t < tiles.end; ++t, ahead.weights += turns * lines * 64) {
        const int64_t row = t * kTileRows;
        const int count = std::min<int64_t>(kTileRows, p.in.rows - row);
        Totals& totals = partial[all > kPassBlocks ? t - tiles.begin : 0];
        if (!first) UNROLL for (Floats& total : totals) total = Floats{};
        if (last) ahead.rows = {row, row + count};
        const Quantized* x = quantized + t * groups + first / kGroupBlocks;
        kernels[count - 1](x, weights, blocks, ahead, totals);
        if (last) out.write(row, count, column, totals, scales, scales + kPanel);
      }
      weights = next;
    }
}

inline void run(const Problem& p) {
  const int64_t tiles = ceil_div(p.in.rows, kTileRows), panels = ceil_div(p.out.width, kPanel);
  if (!tiles) return;
  thread_local Scratch memory;
  Quantized* quantized = memory.get<Quantized>(tiles * p.in.groups());
  for_each_row(p.in.rows, [&](int64_t r) { quantize(p.in, r, quantized); });
  // A chunk of few rows is bound by memory, and streams its weights best in long parts.
  const int64_t chunks = ceil_div(tiles, chunk_tiles(p.in)), each = tiles <= 8 ? 2 : 8;
  const int64_t parts = std::min(ceil_div(each * num_threads(), chunks), ceil_div(p.out.width, 64));
  for_each_task(chunks * parts, [&](int64_t task) {
    chunk(p, quantized, share(tiles, task / parts, chunks), share(panels, task % parts, parts));
  });
}

}  // namespace linear
