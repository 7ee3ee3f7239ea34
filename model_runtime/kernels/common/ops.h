// The operators: each checks its operands, and shares the work among the threads. Results come
// last, and are contiguous.
#pragma once

#include "linear.h"
#include "slot_attention.h"
#include "window_attention.h"

namespace ops {

inline linear::Input input_of(View x, View norm_weight, View norm_bias, double eps) {
  const int64_t rows = x.size[0], width = x.size[1];
  require(norm_weight.dims == norm_bias.dims, "a norm needs a weight and a bias");
  return {x.floats({rows, width}),       rows, width, x.stride[0], norm_weight.optional({width}),
          norm_bias.optional({width}), (float)eps};
}

inline linear::Output output_of(int64_t rows, int64_t activation, View residual, View y) {
  const int64_t width = y.size[1];
  return {y.floats({rows, width}), width, residual.optional({rows, width}), residual.stride[0],
          (linear::Activation)activation};
}

inline Ints* panels_of(View packed, int64_t outputs, int64_t blocks) {
  using linear::kPanel;
  const int64_t words = linear::panel_words(blocks);
  return packed.as<Ints>(Dtype::int8, {ceil_div(outputs, kPanel), words, 4 * kPanel});
}

// Lays out a weight of [outputs, inputs] and its bias as `linear` reads them, over zeros.
inline void pack(View weight, View bias, View packed) {
  using linear::kPanel;
  const auto in = input_of(weight, {}, {}, 0);
  const float* biases = bias.floats({in.rows});
  auto* words = (int32_t*)panels_of(packed, in.rows, in.blocks());
  for_each_row(in.rows, [&](int64_t r) {
    int32_t* lane = words + r / kPanel * linear::panel_words(in.blocks()) * kPanel + r % kPanel;
    linear::pack_output(in.read(r), in.blocks(), biases[r], lane);
  });
}

inline void linear(View x, View packed, View norm_weight, View norm_bias, double eps,
                   int64_t activation, View residual, View y) {
  const auto in = input_of(x, norm_weight, norm_bias, eps);
  const auto out = output_of(in.rows, activation, residual, y);
  linear::run({in, panels_of(packed, out.width, in.blocks()), out});
}

// What comes before a library's product: the norm, and bytes around 128 with a scale for each row.
inline void quantize_rows(View x, View norm_weight, View norm_bias, double eps, View bytes,
                          View scales) {
  const auto in = input_of(x, norm_weight, norm_bias, eps);
  const int64_t padded = in.blocks() * kBlock;
  int8_t* to = bytes.as<int8_t>(Dtype::uint8, {in.rows, padded});
  float* scale = scales.floats({in.rows});
  for_each_row(in.rows, [&](int64_t r) {
    const float* row = in.read(r);
    Floats top = splat(1e-20f);
    for (int64_t i = 0; i < padded; i += kLanes) top = max(top, abs(load(row + i)));
    scale[r] = max_of(top) / 127;
    for (int64_t i = 0; i < padded; i += kBlock)
      store_quantized<128>(to + r * padded + i, load_block(row + i), 1 / scale[r]);
  });
}

// What comes after it, in place.
inline void finish_rows(View y, View scales, View bias, int64_t activation, View residual) {
  const auto out = output_of(y.size[0], activation, residual, y);
  require(y.stride[0] == out.width, "the products are not contiguous");
  const float *scale = scales.floats({y.size[0]}), *biases = bias.floats({out.width});
  for_each_row(y.size[0], [&](int64_t r) {
    float repeated[linear::kPanel];
    std::fill_n(repeated, linear::kPanel, scale[r]);
    for (int64_t column = 0; column < out.width; column += linear::kPanel) {
      linear::Totals totals = {};
      for (int64_t v = 0, i = column; v < kPanelVectors && i < out.width; ++v, i += kLanes)
        totals[v] = load(out.y + r * out.width + i, out.width - i);
      out.write(r, 1, column, totals, repeated, biases + column);
    }
  });
}

// A [rows, heads, head_dim] tensor, which may be a slice of a wider one.
struct Heads {
  View x;
  Heads(View x, int64_t rows, int64_t heads, int64_t head_dim) : x(x) {
    x.floats({rows, heads, head_dim});
  }
  window_attention::Rows operator[](int64_t head) const {
    return {(float*)x.data + head * x.stride[1], x.size[0], x.stride[0]};
  }
};

inline void pack_heads(View keys, View values, window_attention::Packed packed) {
  using namespace window_attention;
  const int64_t length = keys.size[0], heads = keys.size[1];
  require(length > 0, "there are no keys");
  const Heads k(keys, length, heads, kHeadDim), v(values, length, heads, kHeadDim);
  for_each_task(heads, [&](int64_t h) { pack(k[h], v[h], packed[h]); });
}

inline window_attention::Packed packed_of(View tail, int64_t heads) {
  using window_attention::Block;
  auto* blocks = tail.as<Block>(Dtype::int8, {heads, tail.size[1], sizeof(Block)});
  require(tail.stride[1] == sizeof(Block) && tail.stride[0] == tail.size[1] * tail.stride[1] &&
              (uintptr_t)blocks % alignof(Block) == 0, "the tail is not as it was packed");
  return {blocks, tail.size[1]};
}

// Quantises keys and values that many windows attend to.
inline void pack_tail(View keys, View values, View tail) {
  require(tail.size[1] == ceil_div(keys.size[0], kBlock), "an operand has a wrong shape");
  pack_heads(keys, values, packed_of(tail, keys.size[1]));
}

// The queries also attend to the first `tail_length` keys of the tail, if there is one.
inline void window_attention(View queries, View keys, View values, View tail, int64_t tail_length,
                             View out) {
  using namespace window_attention;
  const int64_t rows = queries.size[0], heads = keys.size[1], length = keys.size[0];
  const Heads q(queries, rows, heads, kHeadDim), o(out, rows, heads, kHeadDim);
  const Packed shared = tail.dims ? packed_of(tail, heads) : Packed{};
  require(0 <= tail_length && tail_length <= shared.count * kBlock, "the tail is not that long");
  thread_local Scratch memory;
  const int64_t count = ceil_div(length, kBlock), tiles = ceil_div(rows, kQueries);
  const Packed own = {memory.get<Block>(heads * count), count};
  pack_heads(keys, values, own);
  const int64_t parts = ceil_div(16 * num_threads(), heads);
  for_each_task(heads * parts, [&](int64_t task) {
    const int64_t h = task / parts;
    attend(q[h], {own[h], length}, {shared[h], tail_length}, o[h],
           share(tiles, task % parts, parts));
  });
}

// An int64 for each row.
struct Indices {
  View x;
  Indices(View x, int64_t rows, int64_t begin, int64_t end, const char* problem) : x(x) {
    require(x.dtype == Dtype::int64 && x.dims == 1 && x.size[0] == rows,
            "indices are int64 [rows]");
    for (int64_t i = 0; i < rows; ++i) require(begin <= (*this)[i] && (*this)[i] < end, problem);
  }
  int64_t operator[](int64_t row) const { return ((const int64_t*)x.data)[row * x.stride[0]]; }
};

// Calls `use` with a function that finds the entries of (keys or values, slot, head) in one layer.
template <class T, int head_dim, class Use>
void with_entries(View cache, int64_t layer, const Use& use) {
  using Entry = slot_attention::Entry<T, head_dim>;
  constexpr int64_t width = sizeof(Entry) / sizeof(T);
  require(cache.dims == 6 && cache.size[1] == 2 && cache.size[5] == width &&
              cache.stride[4] == width && cache.stride[5] == 1, "the KV cache has a wrong shape");
  require(0 <= layer && layer < cache.size[0], "no such layer");
  use([&](int64_t half, int64_t slot, int64_t head) {
    const int64_t* stride = cache.stride;
    return (Entry*)((T*)cache.data + layer * stride[0] + half * stride[1] + slot * stride[2] +
                    head * stride[3]);
  });
}

template <class Use>
void with_layer(View cache, int64_t layer, int64_t head_dim, const Use& use) {
  auto typed = [&]<class T>(T) {
    if (head_dim == 64) return with_entries<T, 64>(cache, layer, use);
    if (head_dim == 96) return with_entries<T, 96>(cache, layer, use);
    require(head_dim == 128, "heads are 64, 96 or 128 wide");
    with_entries<T, 128>(cache, layer, use);
  };
  if (cache.dtype == Dtype::int8) return typed(int8_t{});
  if (cache.dtype == Dtype::float16) return typed(Half{});
  require(cache.dtype == Dtype::float32, "the KV cache has a wrong type");
  typed(float{});
}

inline void store(View keys, View values, View cache, int64_t layer, View slots, View positions) {
  const int64_t rows = keys.size[0], heads = cache.size[3], head_dim = keys.size[2];
  const Heads from[] = {{keys, rows, heads, head_dim}, {values, rows, heads, head_dim}};
  const Indices slot(slots, rows, 0, cache.size[2], "no such slot");
  const Indices position(positions, rows, 0, cache.size[4], "no such position");
  with_layer(cache, layer, head_dim, [&](auto find) {
    for_each_row(rows, [&](int64_t row) {
      for (int64_t i = 0; i < 2 * heads; ++i)
        find(i / heads, slot[row], i % heads)[position[row]].set(from[i / heads][i % heads][row]);
    });
  });
}

inline void attend(View queries, View cache, int64_t layer, View slots, View lengths, View out) {
  const int64_t rows = queries.size[0], heads = cache.size[3], head_dim = queries.size[2];
  const Heads q(queries, rows, heads, head_dim), o(out, rows, heads, head_dim);
  const Indices slot(slots, rows, 0, cache.size[2], "no such slot");
  const Indices length(lengths, rows, 1, cache.size[4] + 1, "no such length");
  with_layer(cache, layer, head_dim, [&](auto find) {
    // Head by head, so that rows which share a slot find it in the processor's cache.
    for_each_task(rows * heads, [&](int64_t task) {
      const int64_t row = task % rows, h = task / rows;
      slot_attention::head(q[h][row], find(0, slot[row], h), find(1, slot[row], h), length[row],
                           o[h][row]);
    });
  });
}

}  // namespace ops
