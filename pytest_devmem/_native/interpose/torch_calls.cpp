// Observes PyTorch's calls of NVIDIA's libraries: its copies, and the memory that it lends them.
#include <unordered_map>

#include "attribution/threads.hpp"
#include "bind/bindings.hpp"
#include "interpose/imports.hpp"

namespace devmem {
namespace {

constexpr int kHostToDevice = 1, kDeviceToHost = 2, kByAddress = 4;  // cudaMemcpyKind
constexpr int kDeviceMemory = 2;  // cudaMemoryType: this and managed memory, which follows it

// cudaPointerAttributes, with room for the fields that later releases add.
struct PointerAttributes {
  int type = 0;
  char rest[252];
};

int (*cuda_get_device)(int*);
int (*cuda_pointer_attributes)(PointerAttributes*, const void*);
int (*cuda_memcpy)(void*, const void*, size_t, int);
int (*cuda_memcpy_async)(void*, const void*, size_t, int, void*);
int (*cublas_set_workspace)(void*, void*, size_t);
void* (*cublaslt_workspace)();
int (*cudnn_set_attribute)(void*, int, int, int64_t, const void*);
int (*cudnn_set_dropout)(void*, void*, float, void*, size_t, uint64_t);

uint64_t address_of(const void* data) { return reinterpret_cast<uint64_t>(data); }

bool on_device(const void* data) {
  PointerAttributes attributes;
  return !cuda_pointer_attributes(&attributes, data) && attributes.type >= kDeviceMemory;
}

template <typename Copy>
int counted(void* to, const void* from, size_t bytes, int kind, Copy copy) {
  const bool crosses = kind == kByAddress ? on_device(to) != on_device(from)
                                          : kind == kHostToDevice || kind == kDeviceToHost;
  int gpu = 0;
  if (!crosses || !bytes || cuda_get_device(&gpu) || gpu + 1 >= kDevices) return copy();
  // Before the copy: in a dry run a download ends what is known for certain.
  track_transfer(gpu + 1, bytes, address_of(from), address_of(to), 0);
  if (!ledger.recording()) return copy();
  const int64_t start = now_ns();
  const int status = copy();
  track_transfer(gpu + 1, 0, 0, 0, now_ns() - start);
  return status;
}

int copy(void* to, const void* from, size_t bytes, int kind) {
  return counted(to, from, bytes, kind, [&] { return cuda_memcpy(to, from, bytes, kind); });
}

int copy_async(void* to, const void* from, size_t bytes, int kind, void* stream) {
  return counted(to, from, bytes, kind,
                 [&] { return cuda_memcpy_async(to, from, bytes, kind, stream); });
}

int set_workspace(void* handle, void* data, size_t bytes) {
  ledger.set_purpose(address_of(data), Purpose::cache);
  return cublas_set_workspace(handle, data, bytes);
}

void* get_workspace() {
  void* data = cublaslt_workspace();
  ledger.set_purpose(address_of(data), Purpose::cache);
  return data;
}

int set_dropout(void* descriptor, void* handle, float rate, void* states, size_t bytes,
                uint64_t seed) {
  ledger.set_purpose(address_of(states), Purpose::cache);
  return cudnn_set_dropout(descriptor, handle, rate, states, bytes, seed);
}

// Each call of a cuDNN plan is given a list of its tensors' names, and then its workspace. PyTorch
// names those of a convolution by letters, and those of attention by small numbers.
int set_attribute(void* descriptor, int name, int type, int64_t count, const void* values) {
  constexpr int kTensorNames = 1000, kWorkspace = 1003;
  static thread_local bool is_convolution = false;
  const auto* words = static_cast<const uint64_t*>(values);
  if (name == kTensorNames) is_convolution = std::count(words, words + count, uint64_t{'w'});
  if (name == kWorkspace && count && is_convolution)
    ledger.set_purpose(*words, Purpose::convolution_workspace);
  return cudnn_set_attribute(descriptor, name, type, count, values);
}

struct Wrapped {
  void** original;
  void* wrapper;  // null for a function that we only call
  std::vector<void**> slots = {};
};

template <typename Function>
Wrapped wrapped(Function& original, Function wrapper = nullptr) {
  return {reinterpret_cast<void**>(&original), reinterpret_cast<void*>(wrapper)};
}

// Wraps whatever the slots hold now, be it NVIDIA's function or a dry run's stand-in. Returns
// whether copies are counted.
bool observe_calls(nb::bytes folder) {
  if (cuda_get_device) throw std::runtime_error("PyTorch's calls are observed already");
  std::unordered_map<std::string_view, Wrapped> functions = {
      {"cudaGetDevice", wrapped(cuda_get_device)},
      {"cudaPointerGetAttributes", wrapped(cuda_pointer_attributes)},
      {"cudaMemcpy", wrapped(cuda_memcpy, copy)},
      {"cudaMemcpyAsync", wrapped(cuda_memcpy_async, copy_async)},
      {"cublasSetWorkspace_v2", wrapped(cublas_set_workspace, set_workspace)},
      {"_ZN2at4cuda22getCUDABlasLtWorkspaceEv", wrapped(cublaslt_workspace, get_workspace)},
      {"cudnnBackendSetAttribute", wrapped(cudnn_set_attribute, set_attribute)},
      {"cudnnSetDropoutDescriptor", wrapped(cudnn_set_dropout, set_dropout)}};
  for (const Library& library : Library::loaded()) {
    if (library.path().compare(0, folder.size(), folder.c_str())) continue;
    library.visit_imports([&](const Import& import) {
      const auto at = functions.find(import.name);
      if (at == functions.end()) return;
      if (!*at->second.original) *at->second.original = *import.slot;
      at->second.slots.push_back(import.slot);
    });
  }
  if (!cuda_get_device || !cuda_pointer_attributes || !cuda_memcpy_async) return false;
  for (const auto& [name, function] : functions)
    for (void** slot : function.slots)
      if (function.wrapper) overwrite(slot, function.wrapper);
  return true;
}

}  // namespace

void bind_torch_calls(nb::module_& m) { m.def("observe_torch_calls", observe_calls); }

}  // namespace devmem
