// Checks the tensors, and registers the kernels with torch.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "linear.h"
#include "slot_attention.h"
#include "window_attention.h"

namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
constexpr int kHeadDim = 64;

const float* floats(const Optional& tensor, int64_t count) {
  if (!tensor) return nullptr;
  TORCH_CHECK(tensor->is_contiguous() && tensor->numel() == count, "an operand has a wrong shape");
  return tensor->const_data_ptr<float>();
}

Tensor run_linear(const Tensor& x, const Tensor& packed, const Tensor& scale, const Tensor& bias,
                  const Optional& norm_weight, const Optional& norm_bias, double eps, bool gelu,
                  const Optional& residual) {
  const int64_t rows = x.size(0), inputs = x.size(1), outputs = bias.size(0);
  TORCH_CHECK(x.stride(1) == 1 && inputs % 8 == 0 && outputs % 8 == 0);
  TORCH_CHECK(packed.size(0) == ceil_div(outputs, linear::kPanel) &&
              packed.size(1) == ceil_div(inputs, linear::kBlock));
  Tensor y = at::empty({rows, outputs}, x.options());
  if (rows)
    linear::run({x.const_data_ptr<float>(), rows, inputs, outputs, x.stride(0),
                 (const Ints*)packed.const_data_ptr<int8_t>(), scale.const_data_ptr<float>(),
                 floats(bias, outputs), floats(norm_weight, inputs), floats(norm_bias, inputs),
                 floats(residual, rows * outputs), (float)eps, gelu, y.data_ptr<float>()});
  return y;
}

// `x` is [rows, heads, kHeadDim], and may be a slice of a wider tensor.
window_attention::Rows head_of(const Tensor& x, int64_t head) {
  TORCH_CHECK(x.size(2) == kHeadDim && x.stride(2) == 1);
  return {x.const_data_ptr<float>() + head * x.stride(1), x.size(0), x.stride(0)};
}

// Calls `use` with a function that finds (keys or values, slot, head) in one layer of the pool.
template <class Use>
void with_layer(const Tensor& pool, int64_t layer, const Use& use) {
  TORCH_CHECK(pool.is_contiguous() && pool.size(5) == kHeadDim && layer < pool.size(0));
  auto typed = [&](auto* data) {
    use([&](int64_t half, int64_t slot, int64_t head) {
      TORCH_CHECK(0 <= slot && slot < pool.size(2), "no such slot");
      return data + layer * pool.stride(0) + half * pool.stride(1) + slot * pool.stride(2) +
             head * pool.stride(3);
    });
  };
  if (pool.scalar_type() == at::kHalf)
    typed((Half*)pool.data_ptr());
  else
    typed(pool.data_ptr<float>());
}

void run_store(const Tensor& keys, const Tensor& values, const Tensor& pool, int64_t layer,
               const Tensor& slots, const Tensor& positions) {
  auto slot = slots.accessor<int64_t, 1>(), position = positions.accessor<int64_t, 1>();
  with_layer(pool, layer, [&](auto find) {
    for (int64_t row = 0; row < keys.size(0); ++row) {
      TORCH_CHECK(0 <= position[row] && position[row] < pool.size(4), "no such position");
      for (int64_t half = 0; half < 2; ++half)
        for (int64_t head = 0; head < keys.size(1); ++head) {
          const float* from = head_of(half ? values : keys, head)[row];
          auto* to = find(half, slot[row], head) + position[row] * kHeadDim;
          for (int i = 0; i < kHeadDim; i += 8) store(to + i, load(from + i));
        }
    }
  });
}

Tensor run_attend(const Tensor& queries, const Tensor& pool, int64_t layer, const Tensor& slots,
                  const Tensor& lengths, bool /*split*/) {
  const int64_t rows = queries.size(0), heads = queries.size(1);
  Tensor out = at::empty({rows, heads, kHeadDim}, queries.options());
  with_layer(pool, layer, [&](auto find) {
    // Head by head, so that rows which share a slot find it in the processor's cache.
    for_each_task(rows * heads, [&](int64_t task) {
      int64_t row = task % rows, head = task / rows, slot = slots.accessor<int64_t, 1>()[row];
      int64_t length = lengths.accessor<int64_t, 1>()[row];
      TORCH_CHECK(0 < length && length <= pool.size(4), "no such position");
      slot_attention::head(head_of(queries, head)[row], find(0, slot, head), find(1, slot, head),
                           length, out.data_ptr<float>() + (row * heads + head) * kHeadDim);
    });
  });
  return out;
}

Tensor run_window_attention(const Tensor& queries, const Tensor& keys, const Tensor& values) {
  const int64_t rows = queries.size(0), heads = queries.size(1);
  TORCH_CHECK(keys.sizes() == values.sizes() && keys.size(1) == heads);
  Tensor out = at::empty({rows, heads, kHeadDim}, queries.options());
  const int64_t parts = ceil_div(at::get_num_threads(), heads);
  for_each_task(heads * parts, [&](int64_t task) {
    int64_t head = task / parts, part = task % parts;
    int64_t begin = rows * part / parts, end = rows * (part + 1) / parts;
    auto all = head_of(queries, head);
    window_attention::head({all[begin], end - begin, all.stride}, head_of(keys, head),
                           head_of(values, head),
                           out.data_ptr<float>() + (begin * heads + head) * kHeadDim,
                           heads * kHeadDim);
  });
  return out;
}

}  // namespace

TORCH_LIBRARY(slotstream_cpu, m) {
  m.def("linear(Tensor x, Tensor packed, Tensor scale, Tensor bias, Tensor? norm_weight, "
        "Tensor? norm_bias, float eps, bool gelu, Tensor? residual) -> Tensor");
  m.def("store(Tensor keys, Tensor values, Tensor(a!) pool, int layer, Tensor slots, "
        "Tensor positions) -> ()");
  m.def("attend(Tensor queries, Tensor pool, int layer, Tensor slots, Tensor lengths, "
        "bool split) -> Tensor");
  m.def("window_attention(Tensor queries, Tensor keys, Tensor values) -> Tensor");
}

TORCH_LIBRARY_IMPL(slotstream_cpu, CPU, m) {
  m.impl("linear", run_linear);
  m.impl("store", run_store);
  m.impl("attend", run_attend);
  m.impl("window_attention", run_window_attention);
}
