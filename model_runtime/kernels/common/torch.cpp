// Registers the operators as `torch.ops.LIBRARY`. torch's stable ABI has headers that compile in
// a second, and one build serves every later version of torch.
#define TORCH_TARGET_VERSION 0x020B000000000000  // 2.11

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "ops.h"

int64_t num_threads() {
  uint32_t threads;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  return threads;
}

void run_on_threads(int64_t threads, void (*work)(int64_t, int64_t, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, threads, 1, work, context));
}

namespace {

using torch::stable::Tensor;
using Optional = std::optional<Tensor>;

Dtype dtype_of(const Tensor& x) {
  using torch::headeronly::ScalarType;
  switch (x.scalar_type()) {
    case ScalarType::Float: return Dtype::float32;
    case ScalarType::Half: return Dtype::float16;
    case ScalarType::Char: return Dtype::int8;
    case ScalarType::Byte: return Dtype::uint8;
    case ScalarType::Long: return Dtype::int64;
    default: throw std::runtime_error("an operand has a wrong type");
  }
}

View view(const Tensor& x) {
  require(x.is_cpu(), "an operand is not on the CPU");
  View result = {x.data_ptr(), dtype_of(x), x.dim()};
  require(0 < result.dims && result.dims <= 6, "an operand has a wrong shape");
  std::copy_n(x.sizes().data(), result.dims, result.size);
  std::copy_n(x.strides().data(), result.dims, result.stride);
  return result;
}

View view(const Optional& x) { return x ? view(*x) : View{}; }

Tensor empty(std::initializer_list<int64_t> shape, int32_t dtype = aoti_torch_dtype_float32()) {
  int64_t strides[3], stride = 1;
  for (size_t i = shape.size(); i--; stride *= shape.begin()[i]) strides[i] = stride;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.begin(), strides, dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

std::tuple<int64_t, int64_t, int64_t> layout() {
  return {linear::kPanel, linear::kGroupBlocks * kBlock, sizeof(window_attention::Block)};
}

void run_pack(Tensor weight, Tensor bias, Tensor packed) {
  ops::pack(view(weight), view(bias), view(packed));
}

Tensor run_linear(Tensor x, Tensor packed, int64_t outputs, Optional norm_weight,
                  Optional norm_bias, double eps, int64_t activation, Optional residual) {
  Tensor y = empty({x.size(0), outputs});
  ops::linear(view(x), view(packed), view(norm_weight), view(norm_bias), eps, activation,
              view(residual), view(y));
  return y;
}

std::tuple<Tensor, Tensor> run_quantize_rows(Tensor x, Optional norm_weight, Optional norm_bias,
                                             double eps) {
  Tensor bytes = empty({x.size(0), ceil_div(x.size(1), kBlock) * kBlock}, aoti_torch_dtype_uint8());
  Tensor scales = empty({x.size(0)});
  ops::quantize_rows(view(x), view(norm_weight), view(norm_bias), eps, view(bytes), view(scales));
  return {bytes, scales};
}

void run_finish_rows(Tensor y, Tensor scales, Tensor bias, int64_t activation, Optional residual) {
  ops::finish_rows(view(y), view(scales), view(bias), activation, view(residual));
}

void run_pack_tail(Tensor keys, Tensor values, Tensor tail) {
  ops::pack_tail(view(keys), view(values), view(tail));
}

Tensor run_window_attention(Tensor queries, Tensor keys, Tensor values, Optional tail,
                            int64_t tail_length) {
  Tensor out = empty({queries.size(0), queries.size(1), queries.size(2)});
  ops::window_attention(view(queries), view(keys), view(values), view(tail), tail_length,
                        view(out));
  return out;
}

void run_store(Tensor keys, Tensor values, Tensor cache, int64_t layer, Tensor slots,
               Tensor positions) {
  ops::store(view(keys), view(values), view(cache), layer, view(slots), view(positions));
}

Tensor run_attend(Tensor queries, Tensor cache, int64_t layer, Tensor slots, Tensor lengths, bool) {
  Tensor out = empty({queries.size(0), queries.size(1), queries.size(2)});
  ops::attend(view(queries), view(cache), layer, view(slots), view(lengths), view(out));
  return out;
}

}  // namespace

// These let LIBRARY expand before torch's macros quote it.
#define DEFINE(name, m) STABLE_TORCH_LIBRARY(name, m)
#define IMPLEMENT(name, m) STABLE_TORCH_LIBRARY_IMPL(name, CompositeExplicitAutograd, m)

DEFINE(LIBRARY, m) {
  m.def("layout() -> (int, int, int)");
  m.def("pack(Tensor weight, Tensor bias, Tensor(a!) packed) -> ()");
  m.def("linear(Tensor x, Tensor packed, int outputs, Tensor? norm_weight, "
        "Tensor? norm_bias, float eps, int activation, Tensor? residual) -> Tensor");
  m.def("quantize_rows(Tensor x, Tensor? norm_weight, Tensor? norm_bias, float eps) "
        "-> (Tensor, Tensor)");
  m.def("finish_rows(Tensor(a!) y, Tensor scales, Tensor bias, int activation, Tensor? residual) "
        "-> ()");
  m.def("pack_tail(Tensor keys, Tensor values, Tensor(a!) tail) -> ()");
  m.def("window_attention(Tensor queries, Tensor keys, Tensor values, Tensor? tail, "
        "int tail_length) -> Tensor");
  m.def("store(Tensor keys, Tensor values, Tensor(a!) cache, int layer, Tensor slots, "
        "Tensor positions) -> ()");
  m.def("attend(Tensor queries, Tensor cache, int layer, Tensor slots, Tensor lengths, "
        "bool split) -> Tensor");
}

IMPLEMENT(LIBRARY, m) {
  m.impl("layout", TORCH_BOX(&layout));
  m.impl("pack", TORCH_BOX(&run_pack));
  m.impl("linear", TORCH_BOX(&run_linear));
  m.impl("quantize_rows", TORCH_BOX(&run_quantize_rows));
  m.impl("finish_rows", TORCH_BOX(&run_finish_rows));
  m.impl("pack_tail", TORCH_BOX(&run_pack_tail));
  m.impl("window_attention", TORCH_BOX(&run_window_attention));
  m.impl("store", TORCH_BOX(&run_store));
  m.impl("attend", TORCH_BOX(&run_attend));
}
