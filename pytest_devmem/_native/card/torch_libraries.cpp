// Aims the calls of PyTorch's libraries at the stand-ins. No other library sees them, so nothing
// has to be preloaded, and it does not matter whether PyTorch was imported first.
#include <dlfcn.h>

#include <cstring>
#include <set>

#include "bind/bindings.hpp"
#include "card/stand_ins.hpp"
#include "card/torch_ops.hpp"
#include "interpose/direct_gpu.hpp"

namespace devmem {
namespace {

using namespace std::string_literals;

struct Attached {
  std::mutex mutex;
  std::string folder;
  std::set<std::pair<uintptr_t, std::string>> seen;
  std::atomic<uint64_t> loads{0};
  PyObject* lend = nullptr;
}& attached = *new Attached;

bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

// PyTorch opens the driver and the compiler by name. This is the handle that it gets for them.
char simulated_library;

// The loader searches the paths of the library that calls it. These three therefore end in tail
// calls, which leave PyTorch's library as the caller.
void* open_library(const char* path, int flags) {
  const char* slash = path ? std::strrchr(path, '/') : nullptr;
  const std::string_view file = slash ? slash + 1 : path ? path : "";
  for (const char* name : {"libcuda.so", "libnvidia-ml.so", "libnvrtc.so", "libnvrtc-"})
    if (starts_with(file, name)) return &simulated_library;
  if (!slash && starts_with(file, "libtorch_cuda")) {
    void* handle = dlopen((attached.folder + path).c_str(), flags);
    attach_new_libraries();
    return handle;
  }
  return dlopen(path, flags);
}

void* find_function(void* library, const char* name) {
  return library == &simulated_library ? stand_in_for(name) : dlsym(library, name);
}

int close_library(void* library) { return library == &simulated_library ? 0 : dlclose(library); }

// at::TensorMaker makes every tensor that shares another's memory. Its first field is the address.
constexpr std::string_view kMakeTensor = "_ZN2at11TensorMaker11make_tensorEv";
struct Tensor {
  void* implementation;
  ~Tensor() {}  // With a destructor, it is returned as at::Tensor is.
};
Tensor (*make_tensor)(const uint64_t* maker);

Tensor make_shared_tensor(const uint64_t* maker) {
  const auto owner = attached_card().find(*maker);
  if (owner && owner->kind != Card::kPinned && !attached_card().is_placed(*maker)) {
    const nb::gil_scoped_acquire gil;
    const nb::handle lend(attached.lend);
    lend(*maker);
  }
  return make_tensor(maker);
}

void* replacement(const Import& import, bool is_torch) {
  const std::string_view name = import.name;
  if (name == kMakeTensor && is_torch) {
    if (!make_tensor) make_tensor = reinterpret_cast<decltype(make_tensor)>(*import.slot);
    return reinterpret_cast<void*>(make_shared_tensor);
  }
  if (void* function = op_replacement(import)) return function;
  // MAGMA is linked into PyTorch's own library.
  if (starts_with(name, "_Z") || !(import.foreign || starts_with(name, "magma_"))) return nullptr;
  if (name == "dlopen") return reinterpret_cast<void*>(open_library);
  if (name == "dlsym") return reinterpret_cast<void*>(find_function);
  if (name == "dlclose") return reinterpret_cast<void*>(close_library);
  return stand_in_for(import.name);
}

// One that is called through ctypes, as bitsandbytes is, needs only the CUDA runtime. CuPy has
// stand-ins of its own, and NVIDIA's libraries are never called.
bool is_extension(const Library& library) {
  if (library.needs("libc10_cuda.so") || library.needs("libtorch_cuda.so")) return true;
  for (const char* folder : {"/nvidia/", "/cupy/", "/cupyx/", "/cupy_backends/", "/proc/self/fd/"})
    if (library.path().find(folder) != std::string::npos) return false;
  return library.needs("libcudart.so.12") || library.needs("libcudart.so.13");
}

}  // namespace

void attach_new_libraries() {
  const uint64_t loads = Library::loads();
  if (loads == attached.loads) return;
  const std::lock_guard guard(attached.mutex);
  for (const Library& library : Library::loaded()) {
    if (!attached.seen.emplace(library.base(), library.path()).second) continue;
    const bool is_torch =
        starts_with(library.file(), "libtorch") || starts_with(library.file(), "libc10");
    if (!is_torch && !is_extension(library)) continue;
    const bool is_allocator = library.file() == "libc10_cuda.so";
    library.visit_imports([&](const Import& import) {
      void* function = is_allocator ? stand_in_for(("allocator:"s + import.name).c_str()) : nullptr;
      if (!function) function = replacement(import, is_torch);
      if (!function) return;
      overwrite(import.slot, function);
      count_direct_gpu_calls(library, import, function);
    });
  }
  attached.loads = loads;
}

void attach_to_torch(std::string folder, PyObject* lend) {
  attached.folder = std::move(folder);
  attached.lend = Py_NewRef(lend);
  attach_new_libraries();
}

}  // namespace devmem
