// Runs a step that AOTInductor has compiled. torch's own binding holds the GIL for the whole step,
// which would starve the service's event loop; a method of a registered class releases it.
#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>
#include <torch/custom_class.h>
#include <torch/library.h>

namespace {

class Step : public torch::CustomClassHolder {
 public:
  Step(const std::string& library, std::vector<at::Tensor> state)
      : runner_(library), state_(std::move(state)) {}

  at::Tensor run(at::Tensor inputs) {
    std::vector<at::Tensor> arguments{std::move(inputs)};
    arguments.insert(arguments.end(), state_.begin(), state_.end());
    return runner_.boxed_run(std::move(arguments)).at(0);
  }

 private:
  torch::inductor::AOTIModelContainerRunnerCpu runner_;
  std::vector<at::Tensor> state_;  // weights and caches, shared and not copied
};

}  // namespace

TORCH_LIBRARY(slotstream_aot, library) {
  library.class_<Step>("Step")
      .def(torch::init<std::string, std::vector<at::Tensor>>())
      .def("run", &Step::run);
}
