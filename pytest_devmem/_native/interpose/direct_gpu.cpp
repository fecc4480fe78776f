#include "interpose/direct_gpu.hpp"

#include <map>

#include "attribution/threads.hpp"
#include "bind/bindings.hpp"

namespace devmem {
namespace {

int (*get_device)(int*);

// The runtime's calls begin with the same arguments. One that a call lacks goes unused.
template <int>
struct Runtime {
  static inline int (*real)(uintptr_t, uintptr_t, uintptr_t);

  static int allocate(uintptr_t result, size_t size, uintptr_t more) {
    const int status = real(result, size, more);
    int gpu = 0;
    if (status || !size || this_thread().in_upstream) return status;
    if (get_device) get_device(&gpu);
    Request request{*reinterpret_cast<uint64_t*>(result), Amount::exactly(in_gpu_units(size)),
                    static_cast<Device>(std::min(gpu + 1, kDevices - 1))};
    request.source = Source::direct;
    ledger.add_to_other_pools(request.device, request.size.bytes);
    track(request);
    return status;
  }

  static int free(uintptr_t address, uintptr_t stream, uintptr_t) {
    const int status = real(address, stream, 0);
    if (!status) ledger.release_direct(address, op_at_free());
    return status;
  }
};

struct Wrapper {
  void *real, *counted;
};

template <int I>
Wrapper wrapper(int (*counted)(uintptr_t, uintptr_t, uintptr_t)) {
  return {&Runtime<I>::real, reinterpret_cast<void*>(counted)};
}

}  // namespace

void count_direct_gpu_calls(const Library& library, const Import& import, void* stand_in) {
  static const auto& wrappers = *new std::map<std::string_view, Wrapper>{
      {"cudaGetDevice", {&get_device, nullptr}},
      {"cudaMalloc", wrapper<0>(Runtime<0>::allocate)},
      {"cudaMallocManaged", wrapper<1>(Runtime<1>::allocate)},
      {"cudaMallocAsync", wrapper<2>(Runtime<2>::allocate)},
      {"cudaFree", wrapper<3>(Runtime<3>::free)},
      {"cudaFreeAsync", wrapper<4>(Runtime<4>::free)}};
  const auto at = wrappers.find(import.name);
  // PyTorch's allocator is observed already, as is CuPy's use of the runtime.
  if (at == wrappers.end() || library.file() == "libc10_cuda.so" ||
      library.path().find("/cupy_backends/") != std::string::npos)
    return;
  void*& real = *static_cast<void**>(at->second.real);
  if (stand_in)
    real = stand_in;
  else if (!real && !library.contains(*import.slot))
    real = *import.slot;
  if (at->second.counted && (stand_in || *import.slot == real))
    overwrite(import.slot, at->second.counted);
}

}  // namespace devmem
