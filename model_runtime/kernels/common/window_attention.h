// The encoder's attention, with both products in 8-bit integers and an online softmax.
//
// A lane is a query, so no maximum or sum crosses lanes. Keys have a scale each, once their mean,
// which the softmax ignores, is taken off. Values and weights have scales for each block of keys,
// so the many small weights beside a large one elsewhere are not rounded to nothing.
#pragma once

#include "simd.h"

namespace window_attention {

constexpr int kHeadDim = kBlock, kVectors = kHeadDim / kLanes;
constexpr int kQueries = kQueryVectors * kLanes;  // in a tile

// One head of a [positions, heads, kHeadDim] tensor.
struct Rows {
  float* data;
  int64_t count, stride;
  float* operator[](int64_t i) const { return data + i * stride; }
  Rows from(int64_t i) const { return {(*this)[i], count - i, stride}; }
};

struct Block {
  int8_t keys[kBlock][kHeadDim];
  Ints values[kSteps][kVectors];  // A lane holds one channel of four keys.
  float key_scales[kBlock];
  Floats value_scales[kVectors];
  float centre[kHeadDim];  // What was taken off the keys; the same in all blocks of one packing.
};

// [heads, count]
struct Packed {
  Block* blocks;
  int64_t count;
  Block* operator[](int64_t head) const { return blocks + head * count; }
};

// The first `length` keys and values of one head.
struct Keys {
  const Block* blocks;
  int64_t length;
};

// Nearly kRoughGain * 2 ** (x / kOctave - 127), for an x that is not above 127 * kOctave.
//
// Read as a float's bits, x is its exponential with a straight line for each octave. The errors of
// two such, half an octave apart, largely cancel: the sum is within 0.8%, a step or two of a byte.
constexpr float kOctave = 1 << 23, kRoughGain = 2.082f;
INLINE Floats rough_exp2(Floats x) {
  const Ints bits = __builtin_convertvector(max(splat(67 * kOctave), x), Ints);  // No denormals.
  return fma((Floats)(bits + (1 << 22)), splat(0.70710678f), (Floats)bits);
}

// Rounds x * factor + offset, within [0, 255], and puts each lane's four results in its bytes.
INLINE Ints interleave(const Floats* x, Floats factor, float offset) {
  Words word = Words{} - 0x4B000000;  // The bits of 2 ** 23, which the shifts drop from the others.
  UNROLL for (int i = 0; i < 4; ++i)
    word += (Words)fma(x[i], factor, splat((1 << 23) + offset)) << 8 * i;
  return (Ints)word;
}

INLINE Ints interleave_signed(const Floats* x, Floats factor) {
  return interleave(x, factor, 128) ^ (int32_t)0x80808080;
}

// Quantises each lane's kBlock values as weights, and returns the scales.
inline Floats quantize_lanes(const Floats (&x)[kBlock], Ints* out, int stride) {
  Floats top = splat(1e-15f), squares[2] = {};
  for (int i = 0; i < kBlock; i += 4) UNROLL for (int j = 0; j < 4; ++j)
    top = max(top, abs(x[i + j])), squares[j / 2] = fma(x[i + j], x[i + j], squares[j / 2]);
  Floats scale = top / 127;
  if constexpr (kShortSums) scale = max(scale, sqrt(max(squares[0], squares[1])) / kWeightNorm);
  const Floats factor = 1 / scale;
  for (int step = 0; step < kSteps; ++step)
    out[step * stride] = interleave_signed(x + 4 * step, factor);
  return scale;
}

// The last block is filled with copies of the last key.
inline void pack(Rows keys, Rows values, Block* blocks) {
  Floats mean[kVectors] = {}, x[kBlock];
  // Any centre gives the same softmax, so a sample's mean will do.
  const int64_t samples = std::min<int64_t>(keys.count, kBlock);
  for (int64_t i = 0; i < samples; ++i) UNROLL for (int v = 0; v < kVectors; ++v)
    mean[v] += load(keys[i * keys.count / samples] + v * kLanes) * (1.f / samples);
  for (int64_t first = 0; first < keys.count; first += kBlock, ++blocks) {
    std::memcpy(blocks->centre, mean, sizeof mean);
    auto at = [&](int i) { return std::min(first + i, keys.count - 1); };
    for (int i = 0; i < kBlock; ++i) {
      for (int line = 0; line < kHeadDim; line += 16)
        __builtin_prefetch(keys[at(i + 8)] + line), __builtin_prefetch(values[at(i)] + line, 0, 2);
      auto key = load_block(keys[at(i)]);
      UNROLL for (int v = 0; v < kVectors; ++v) key[v] -= mean[v];
      blocks->key_scales[i] = quantize_block(key, blocks->keys[i]);
    }
    for (int v = 0; v < kVectors; ++v) {
      for (int i = 0; i < kBlock; ++i) x[i] = load(values[at(i)] + v * kLanes);
      blocks->value_scales[v] = quantize_lanes(x, &blocks->values[0][v], kVectors);
    }
  }
}

// The attention of kQueries queries, one block of keys at a time. Scores are in base 2.
class Tile {
  using Lanes = Floats[kQueryVectors];
  Ints queries_[kSteps][kQueryVectors], starts_[kQueryVectors], weights_[kSteps][kQueryVectors];
  Lanes scores_[kBlock];  // Before the queries' scales.
  Lanes query_scales_, weight_scales_, block_top_;
  Lanes tail_shift_ = {};  // What the tail's other centre takes off its scores.
  Lanes top_, total_ = {}, sums_[kHeadDim] = {};  // The last two are relative to 2 ** top_.

  void score(const Block& block, int64_t count) {
    Lanes top;
    UNROLL for (Floats& v : top) v = splat(-INFINITY);
    for (int i = 0; i < kBlock; i += kKeyRows) {
      Ints sums[kKeyRows][kQueryVectors];
      UNROLL for (auto& row : sums)
        UNROLL for (int v = 0; v < kQueryVectors; ++v) row[v] = starts_[v];
      asm volatile("" ::: "memory");  // Or the compiler copies the queries to the stack.
      multiply<true>(sums, block.keys[i], kHeadDim, 4, queries_[0]);
      UNROLL for (int r = 0; r < kKeyRows; ++r) UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        scores_[i + r][v] = to_floats(widen(sums[r][v])) * block.key_scales[i + r];
        top[v] = max(top[v], scores_[i + r][v]);
      }
    }
    if (count < kBlock) {
      for (int64_t i = count; i < kBlock; ++i)
        UNROLL for (Floats& v : scores_[i]) v = splat(-INFINITY);
      UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        top[v] = scores_[0][v];
        for (int64_t i = 1; i < count; ++i) top[v] = max(top[v], scores_[i][v]);
      }
    }
    UNROLL for (int v = 0; v < kQueryVectors; ++v) block_top_[v] = top[v] * query_scales_[v];
  }

  // Turns the block's scores into bytes, and brings the sums so far to the new largest score.
  void weigh(int v) {
    const Floats scale = query_scales_[v] * kOctave, shift = (127 - block_top_[v]) * kOctave;
    auto weight = [&](int i) { return rough_exp2(fma(scores_[i][v], scale, shift)); };
    Floats factor = splat((kZeroPoint + kActivationRange) / kRoughGain);
    Ints total = {};  // Of the rounded weights, so that they add up to exactly 1.
    auto keep = [&](int step, const Floats* x) {
      weights_[step][v] = interleave(x, factor, 0);
      total = dot(total, weights_[step][v], Ints{} + 0x01010101);
    };
    if constexpr (kShortSums) {
      Floats x[kBlock], squares[2] = {};
      for (int i = 0; i < kBlock; i += 4) UNROLL for (int j = 0; j < 4; ++j)
        x[i + j] = weight(i + j), squares[j / 2] = fma(x[i + j], x[i + j], squares[j / 2]);
      factor = min(factor, kActivationNorm / sqrt(max(squares[0], squares[1])));
      for (int step = 0; step < kSteps; ++step) keep(step, x + 4 * step);
    } else {
      for (int i = 0; i < kBlock; i += 4) {
        const Floats x[] = {weight(i), weight(i + 1), weight(i + 2), weight(i + 3)};
        keep(i / 4, x);
      }
    }
    if (max_of(block_top_[v] - top_[v]) > 0) {
      const Floats top = max(top_[v], block_top_[v]), decay = exp2<4>(top_[v] - top);
      for (Lanes& sum : sums_) sum[v] *= decay;
      total_[v] *= decay, top_[v] = top;
    }
    weight_scales_[v] = exp2<4>(block_top_[v] - top_[v]) / factor;
    total_[v] = fma(to_floats(widen(total)), weight_scales_[v], total_[v]);
  }

  void add_values(const Block& block) {
    for (int i = 0; i < kHeadDim; i += kKeyRows) {
      Ints sums[kKeyRows][kQueryVectors] = {};
      asm volatile("" ::: "memory");  // As in `score`.
      multiply<false>(sums, (const int8_t*)block.values + 4 * i, 4, 4 * kHeadDim, weights_[0]);
      const float* scales = (const float*)block.value_scales + i;
      UNROLL for (int r = 0; r < kKeyRows; ++r) UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        const Floats products = to_floats(widen(sums[r][v])) * scales[r];
        sums_[i + r][v] = fma(products, weight_scales_[v], sums_[i + r][v]);
      }
    }
  }

 public:
  // Spare lanes repeat the last query.
  Tile(Rows queries, Keys own, Keys tail) {
    for (int v = 0; v < kQueryVectors; ++v) {
      Floats x[kHeadDim];
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* query = queries[std::min<int64_t>(v * kLanes + lane, queries.count - 1)];
        for (int i = 0; i < kHeadDim; ++i) ((float*)x)[i * kLanes + lane] = query[i];
      }
      const Floats scale = quantize_lanes(x, &queries_[0][v], kQueryVectors), factor = 1 / scale;
      starts_[v] = Ints{};
      for (int step = 0; step < kSteps; ++step)
        starts_[v] = dot(starts_[v], (Ints)(Words{} + 0x01010101u * kZeroPoint),
                         interleave_signed(x + 4 * step, -factor));
      query_scales_[v] = scale * (kLog2E / 8), top_[v] = splat(-INFINITY);
      if (!tail.length) continue;
      for (int i = 0; i < kHeadDim; ++i)
        tail_shift_[v] += x[i] * ((tail.blocks->centre[i] - own.blocks->centre[i]) * (kLog2E / 8));
    }
  }

  void start_tail() {
    for (int v = 0; v < kQueryVectors; ++v) top_[v] -= tail_shift_[v];
  }

  // `count` is how many keys there are from this block on.
  void attend(const Block& block, int64_t count) {
    score(block, count);
    for (int v = 0; v < kQueryVectors; ++v) weigh(v);
    add_values(block);
  }

  void write(Rows out) {
    for (int v = 0; v < kQueryVectors; ++v) {
      const Floats inverse = 1 / total_[v];
      for (Lanes& sum : sums_) sum[v] *= inverse;
    }
    for (int64_t lane = 0; lane < std::min<int64_t>(kQueries, out.count); ++lane)
      for (int i = 0; i < kHeadDim; ++i) out[lane][i] = ((const float*)sums_[i])[lane];
  }
};

inline void attend(Rows queries, Keys own, Keys tail, Rows out, Range tiles) {
  for (int64_t first = tiles.begin * kQueries; first < tiles.end * kQueries; first += kQueries) {
    Tile tile(queries.from(first), own, tail);
    int64_t row = first;
    auto attend_all = [&](Keys keys) {
      for (int64_t b = 0; b * kBlock < keys.length; ++b) {
        // Rows lie far apart, so fetch this tile's results and the next one's queries bit by bit.
        for (int i = 0; i < 8 && row < first + kQueries; ++i, ++row)
          for (int line = 0; line < kHeadDim; line += 16) {
            __builtin_prefetch(out[row] + line, 0, 2);
            __builtin_prefetch(queries[row + kQueries] + line, 0, 2);
          }
        tile.attend(keys.blocks[b], keys.length - b * kBlock);
      }
    };
    attend_all(own);
    tile.start_tail();
    attend_all(tail);
    tile.write(out.from(first));
  }
}

}  // namespace window_attention
