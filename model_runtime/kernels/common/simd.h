// Arithmetic over the vectors of one instruction set, whose folder is on the include path.
//
// Besides `Floats`, `Ints` and their basic operations, its isa.h defines:
//  - store_bytes(p, a, b, offset): rounds two vectors to bytes, in their order, and adds `offset`.
//  - dot(sums, activations, weights): adds four products of bytes to each lane. Activations are
//    within kActivationRange, and stored with kZeroPoint added.
//  - widen(sums): a block's sums as int32. With kShortSums, a lane held two of 16 bits until then.
//  - kTileRows by kPanelVectors, and kKeyRows by kQueryVectors: tiles that fill its registers.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "host.h"
#include "isa.h"

#ifndef UNROLL  // Emulated, unrolled tiles would take minutes to compile.
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define INLINE inline __attribute__((always_inline))

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr float kLog2E = 1.44269504f;
// A core reads memory a fifth faster in four places at once than in one.
constexpr int kStreams = 4;

inline Floats splat(float x) { return x - Floats{}; }
inline Floats abs(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// These two take fewer than kLanes at the end of a row.
INLINE Floats load(const float* p, int64_t count = kLanes) {
  Floats x = {};
  if (count >= kLanes) return std::memcpy(&x, p, sizeof x), x;
  Floats some = {};
  return std::memcpy(&some, p, count * sizeof(float)), some;
}

INLINE void store(float* p, Floats x, int64_t count = kLanes) {
  if (count >= kLanes) return (void)std::memcpy(p, &x, sizeof x);
  Floats some = x;
  std::memcpy(p, &some, count * sizeof(float));
}

// 2 ** x for x below 127, by a polynomial of its fraction: degree 4 is good to 6e-5, and degree 7
// to float32's rounding.
template <int degree>
INLINE Floats exp2(Floats x) {
  constexpr float terms[] = {1.f,           0.693147181f,  0.240226507f,   0.0555041087f,
                             0.0096181291f, 0.0013333558f, 0.00015403530f, 0.000015252734f};
  constexpr float round = 3 << 22;  // Adding it leaves the nearest integer in the low bits.
  x = max(splat(-60.f), x);         // Keeps products with the result clear of slow denormals.
  Floats whole = x + round, fraction = x - (whole - round), y = splat(terms[degree]);
  UNROLL for (int i = degree - 1; i >= 0; --i) y = fma(y, fraction, splat(terms[i]));
  return (Floats)((Words)y + ((Words)whole << 23));
}

// Products are summed in integers over a block of inputs, four in a step.
constexpr int kBlock = 64, kSteps = kBlock / 4;
// For kShortSums, the longest that the 32 values of one sum may be as a vector, less the most that
// rounding adds. Inputs 0 and 1 of every step go to one sum, 2 and 3 to the other.
constexpr float kActivationNorm = 136 - 2.83f, kWeightNorm = 240 - 2.83f;

// Adds a block's products to `sums`. Each row's four bytes of a step, at `words`, are multiplied
// with every lane of `columns`, which is [kSteps, vectors].
template <bool rows_are_activations, int rows, int vectors>
INLINE void multiply(Ints (&sums)[rows][vectors], const int8_t* words, int row_stride,
                     int step_stride, const Ints* columns) {
  UNROLL for (int step = 0; step < kSteps; ++step) {
    Ints column[vectors];
    UNROLL for (int v = 0; v < vectors; ++v) column[v] = columns[step * vectors + v];
    UNROLL for (int r = 0; r < rows; ++r) {
      float word;  // As a float, its broadcast is only a load on AMD's processors too.
      std::memcpy(&word, words + r * row_stride + step * step_stride, 4);
      Ints row = (Ints)splat(word);
      UNROLL for (int v = 0; v < vectors; ++v)
        sums[r][v] = rows_are_activations ? dot(sums[r][v], row, column[v])
                                          : dot(sums[r][v], column[v], row);
    }
  }
}

template <int count>
using Vectors = std::array<Floats, count / kLanes>;

template <int count = kBlock>
INLINE Vectors<count> load_block(const float* p) {
  Vectors<count> x;
  UNROLL for (size_t v = 0; v < x.size(); ++v) x[v] = load(p + v * kLanes);
  return x;
}

// How large some blocks of values are, for quantising them with one scale.
class Spread {
  Floats top_ = {}, squares_ = {};

 public:
  INLINE Spread& add(const Vectors<kBlock>& x) {
    Floats top = abs(x[0]);  // Apart, so that the blocks' chains overlap.
    UNROLL for (size_t v = 1; v < x.size(); ++v) top = max(top, abs(x[v]));
    UNROLL for (Floats v : x) squares_ = fma(v, v, squares_);
    top_ = max(top_, top);
    return *this;
  }

  // The least scale that keeps them within `range` and, for kShortSums, within `norm`.
  INLINE float scale(float range, float norm) const {
    const float scale = max_of(top_) * (1 / range);
    if constexpr (!kShortSums) return scale;
    float sums[2] = {};
    UNROLL for (int i = 0; i < kLanes; ++i) sums[i / 2 % 2] += squares_[i];
    return std::max(scale, std::sqrt(std::max(sums[0], sums[1])) * (1 / norm));
  }

  INLINE float activation_scale() const {
    return std::max(scale(kActivationRange, kActivationNorm), 1e-20f);
  }
};

// Rounds x * factor, which is within [-127, 127], and stores it with `offset` added.
template <int offset, size_t vectors>
INLINE void store_quantized(int8_t* out, const std::array<Floats, vectors>& x, float factor) {
  UNROLL for (size_t v = 0; v < vectors; v += 2)
    store_bytes(out + v * kLanes, x[v] * factor, x[v + 1] * factor, offset);
}

// Quantises a block of activations, and returns its scale.
INLINE float quantize_block(const Vectors<kBlock>& x, int8_t* out) {
  const float scale = Spread().add(x).activation_scale();
  store_quantized<kZeroPoint>(out, x, 1 / scale);
  return scale;
}
