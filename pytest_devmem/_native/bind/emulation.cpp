#include <nanobind/stl/array.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "bind/bindings.hpp"
#include "card/card.hpp"
#include "emulation/launcher.hpp"
#include "emulation/services.hpp"
#include "ledger/ledger.hpp"

namespace devmem {
namespace {

using Triple = std::array<uint32_t, 3>;

// A launch holds the GIL, which is quickest for short kernels. A long one calls this to let other
// threads run, and to run the handlers of signals such as Ctrl-C.
bool let_python_run() {
  // Before Python 3.14, a daemon thread that asks for the GIL during shutdown is ended by
  // unwinding its stack. Generated code cannot be unwound, so the thread sleeps here instead.
  struct SleepIfUnwound {
    bool unwinding = true;
    ~SleepIfUnwound() {
      while (unwinding) pause();
    }
  } guard;
  PyEval_RestoreThread(PyEval_SaveThread());
  guard.unwinding = false;
  return PyErr_CheckSignals() == 0;
}

// None, or what went wrong.
nb::object run(const emulation::Request& request) {
  const emulation::Outcome outcome = emulation::launch(request);
  if (!outcome.output.empty()) {  // a driver also writes to C's stream, and not to sys.stdout
    std::fwrite(outcome.output.data(), 1, outcome.output.size(), stdout);
    std::fflush(stdout);
  }
  if (outcome.interrupted) throw nb::python_error();
  if (outcome.error.empty()) return nb::none();
  return nb::steal(PyUnicode_DecodeUTF8(outcome.error.data(), outcome.error.size(), "replace"));
}

emulation::Request request_for(uintptr_t code, uintptr_t shape, uintptr_t data) {
  emulation::Request request{reinterpret_cast<void*>(code),
                             reinterpret_cast<const emulation::KernelShape*>(shape),
                             reinterpret_cast<std::byte*>(data)};
  request.may_go_on = let_python_run;
  return request;
}

nb::object launch_kernel(uintptr_t code, uintptr_t shape, uintptr_t data, Triple grid, Triple block,
                         uint32_t shared_bytes, const std::vector<nb::bytes>& arguments,
                         double block_seconds, double launch_seconds) {
  emulation::Request request = request_for(code, shape, data);
  request.grid = {grid[0], grid[1], grid[2]};
  request.block = {block[0], block[1], block[2]};
  request.dynamic_shared_size = shared_bytes;
  request.block_seconds = block_seconds;
  request.launch_seconds = launch_seconds;
  for (const nb::bytes& each : arguments) request.arguments.emplace_back(each.c_str(), each.size());
  return run(request);
}

uint64_t word_at(std::string_view bytes, size_t offset) {
  uint64_t word;
  std::memcpy(&word, bytes.data() + offset, sizeof word);
  return word;
}

// Launches one kernel, while every value on the card is known. It takes only the launches that
// `Launcher` in launches.py would plainly compute, and leaves any other to that. The caller keeps
// the card and the kernel's module alive.
struct PlainLaunch {
  Card& card;
  uint64_t function;
  uintptr_t code, shape, data;
  std::vector<std::pair<size_t, size_t>> pointers;  // each an argument, and an offset in it
  uint32_t most_threads;
  std::pair<uint64_t, uint64_t> arena;  // CuPy's addresses that have memory behind them
  uint64_t limit;
  bool may_alias;

  // False if it did not launch, and otherwise as `run`.
  nb::object launch(double block_seconds, double launch_seconds, uint32_t grid_x, uint32_t grid_y,
                    uint32_t grid_z, uint32_t x, uint32_t y, uint32_t z, uint32_t shared_bytes,
                    uint64_t stream, uintptr_t table) const {
    emulation::Request request = request_for(code, shape, data);
    const LaunchShape sizes{{grid_x, grid_y, grid_z},
                            {x, y, z},
                            shared_bytes,
                            request.shape->static_shared_size,
                            most_threads};
    if (card.streams.any_capture() || std::getenv("PYTEST_DEVMEM_KERNEL_SECONDS") ||
        !card.launch_problem(function, sizes).empty())
      return nb::bool_(false);
    request.arguments.reserve(request.shape->parameter_count);
    for (uint32_t index = 0; index < request.shape->parameter_count; index++) {
      const char* bytes = reinterpret_cast<const char* const*>(table)[index];
      request.arguments.emplace_back(bytes, request.shape->parameters()[index].size);
    }
    if (!is_within_limits(request.arguments) || card.streams.admit(stream)) return nb::bool_(false);
    request.grid = {grid_x, grid_y, grid_z};
    request.block = {x, y, z};
    request.dynamic_shared_size = shared_bytes;
    request.block_seconds = block_seconds;
    request.launch_seconds = launch_seconds;
    return run(request);
  }

  bool is_within_limits(const std::vector<std::string_view>& arguments) const {
    // Broadcasting can give an array far more items than its block holds. They are its second word.
    for (const std::string_view argument : arguments)
      if (argument.size() >= 32 && word_at(argument, 8) > limit) return false;
    std::vector<uint64_t> blocks;
    for (const auto& [index, offset] : pointers) {
      const uint64_t address = word_at(arguments[index], offset);
      const auto allocation = card.find(address);
      if (!allocation) continue;  // It is no pointer, or the kernel will fault at it.
      if (address < arena.first || address >= arena.second) return false;
      if (may_alias && allocation->size <= limit) continue;
      const auto block = ledger.gpu_block_at(address);
      if (!block || block->size.bytes > limit) return false;
      if (may_alias) continue;
      if (std::count(blocks.begin(), blocks.end(), block->serial)) return false;
      blocks.push_back(block->serial);
    }
    return true;
  }
};

}  // namespace

void bind_emulation(nb::module_& m) {
  nb::class_<PlainLaunch>(m, "PlainLaunch", nb::is_final())
      .def(nb::init<Card&, uint64_t, uintptr_t, uintptr_t, uintptr_t,
                    std::vector<std::pair<size_t, size_t>>, uint32_t, std::pair<uint64_t, uint64_t>,
                    uint64_t, bool>())
      .def("launch", &PlainLaunch::launch);
  m.def("launch_kernel", launch_kernel);
  m.def("kernel_services", [] {
    emulation::Symbols symbols;
    emulation::add_rounding_symbols(symbols);
    emulation::add_system_symbols(symbols);
    return symbols;
  });
}

}  // namespace devmem
