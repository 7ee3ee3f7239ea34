// Tensors, threads and scratch memory, with nothing of torch in them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <stdexcept>

// Whoever links the kernels defines these two. The second calls `work` once on each thread.
int64_t num_threads();
void run_on_threads(int64_t threads, void (*work)(int64_t, int64_t, void*), void* context);

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::runtime_error(problem);
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class Dtype : int64_t { float32, float16, int8, uint8, int64 };

// A tensor that someone else owns. An optional one that is absent has no dimensions.
struct View {
  void* data;
  Dtype dtype;
  int64_t dims, size[6], stride[6];

  // The data, once it is known to have this type and shape, and adjacent elements.
  template <class T>
  T* as(Dtype type, std::initializer_list<int64_t> shape) const {
    require(dtype == type, "an operand has a wrong type");
    require(std::equal(shape.begin(), shape.end(), size, size + dims),
            "an operand has a wrong shape");
    require(size[dims - 1] <= 1 || stride[dims - 1] == 1, "an operand's last stride is not 1");
    return (T*)data;
  }

  float* floats(std::initializer_list<int64_t> shape) const {
    return as<float>(Dtype::float32, shape);
  }
  float* optional(std::initializer_list<int64_t> shape) const {
    return dims ? floats(shape) : nullptr;
  }
};

// Memory that a thread keeps between calls, aligned to a cache line.
class Scratch {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;

 public:
  template <class T>
  T* get(int64_t count) {
    if (int64_t needed = ceil_div(count * sizeof(T), sizeof(Line)); needed > capacity_)
      lines_.reset(new Line[capacity_ = needed]());
    return (T*)lines_.get();
  }
};

// Threads take tasks as they come free, so one that shares its core holds up no other.
template <class Task>
void for_each_task(int64_t count, const Task& task) {
  std::atomic<int64_t> next = 0;
  auto work = [&] {
    for (int64_t i; (i = next++) < count;) task(i);
  };
  auto call = [](int64_t, int64_t, void* context) { (*(decltype(work)*)context)(); };
  run_on_threads(std::min(count, num_threads()), call, &work);
}

template <class Task>
void for_each_row(int64_t rows, const Task& task) {
  constexpr int64_t kGroup = 24;  // Fewer are not worth another thread's waking.
  for_each_task(ceil_div(rows, kGroup), [&](int64_t group) {
    for (int64_t row = group * kGroup; row < std::min(rows, (group + 1) * kGroup); ++row) task(row);
  });
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal parts of [0, count).
inline Range share(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}
