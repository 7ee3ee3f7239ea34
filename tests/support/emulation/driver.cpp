// Runs the operators without torch, which is what lets them run under an emulator.
//
// It reads a name and the arguments from stdin, and writes an error's text, or else every tensor
// as the operator left it. __init__.py is the other end.
#include <cstdio>
#include <string>
#include <tuple>
#include <vector>

#include "ops.h"

int64_t num_threads() { return 3; }  // In turn, but the work is divided as it would be.

void run_on_threads(int64_t threads, void (*work)(int64_t, int64_t, void*), void* context) {
  for (int64_t i = 0; i < threads; ++i) work(i, i + 1, context);
}

struct Buffer {
  Scratch memory;
  size_t size;
  char* data() { return memory.get<char>(size); }
};

std::vector<Buffer> buffers;

void read_into(void* to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

template <class T>
T read() {
  T value;
  read_into(&value, sizeof value);
  return value;
}

template <>
View read() {
  View view;
  read_into(&view, sizeof view);
  Buffer& buffer = buffers.emplace_back(Scratch(), read<int64_t>());
  read_into(view.data = buffer.data(), buffer.size);
  return view;
}

template <class... Arguments>
void call(void (*op)(Arguments...)) {
  std::tuple<Arguments...> arguments{read<Arguments>()...};
  try {
    std::apply(op, arguments);
  } catch (const std::runtime_error& error) {
    return (void)puts(error.what());
  }
  puts("");
  for (Buffer& buffer : buffers) fwrite(buffer.data(), 1, buffer.size, stdout);
}

int main() {
  printf("%d %d %zu\n", linear::kPanel, linear::kGroupBlocks * kBlock,
         sizeof(window_attention::Block));
  while (fflush(stdout), buffers.clear(), true) {
    std::string name;
    for (char c; (c = read<char>()) != '\n';) name += c;
    if (name == "pack") call(ops::pack);
    if (name == "linear") call(ops::linear);
    if (name == "quantize_rows") call(ops::quantize_rows);
    if (name == "finish_rows") call(ops::finish_rows);
    if (name == "pack_tail") call(ops::pack_tail);
    if (name == "window_attention") call(ops::window_attention);
    if (name == "store") call(ops::store);
    if (name == "attend") call(ops::attend);
  }
}
