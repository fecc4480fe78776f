#include "card/torch_ops.hpp"

#include <dlfcn.h>

#include "attribution/threads.hpp"
#include "bind/bindings.hpp"

namespace devmem {
namespace {

// Whether the innermost op that was entered has launched. Those inside it are then not entered.
thread_local bool launched = false;
PyObject* on_stray_launch = nullptr;  // set once, and only on the emulator

// PyTorch wraps the 2 of `x + 2` in a tensor, and unwraps that for a kernel in Python, or fails an
// assertion if it is on a GPU. Our kernels must pass the very same tensor on.
constexpr std::string_view kToPython = "_ZN5torch3jit10toPyObjectEN3c106IValueE";
constexpr const char* kWrapTensor = "_Z16THPVariable_WrapRKN2at10TensorBaseE";
constexpr uint32_t kTensorTag = 1;
struct IValue {
  void* payload;
  uint32_t tag;
};
struct Object {
  PyObject* pointer;
  ~Object() {}  // With a destructor, it is returned as pybind11's object is.
};
Object (*to_python_object)(IValue*);
PyObject* (*wrap_tensor)(void* const* tensor);

// The tensors behind the numbers that were unwrapped last. The op's arguments keep them alive.
constexpr size_t kMostNumbers = 8;
thread_local void* unwrapped[kMostNumbers];
thread_local size_t unwrapped_count = 0;

Object keeping_numbers(IValue* value) {
  if (!on_stray_launch || value->tag != kTensorTag) return to_python_object(value);
  void* const tensor = value->payload;
  try {
    PyObject* const result = to_python_object(value).pointer;
    if (PyLong_Check(result) || PyFloat_Check(result) || PyComplex_Check(result))
      unwrapped[unwrapped_count++ % kMostNumbers] = tensor;
    return {result};
  } catch (const std::exception& error) {
    if (std::string_view(error.what()).find("is_cpu()") == std::string_view::npos) throw;
    return {wrap_tensor(&tensor)};
  }
}

nb::object unwrapped_tensor(size_t age) {
  if (age >= std::min(kMostNumbers, unwrapped_count)) throw nb::index_error("no such number");
  return nb::steal(wrap_tensor(&unwrapped[(unwrapped_count - 1 - age) % kMostNumbers]));
}

// The real kernel has given its warnings by the time that the CPU's runs.
constexpr std::string_view kWarn = "_ZN3c104warnERKNS_7WarningE";
void (*torch_warn)(const void*);

void warn_unless_ours(const void* warning) {
  if (!this_thread().untracked) torch_warn(warning);
}

// A slot that has not been used yet leads to the loader, which would overwrite it. So the function
// is looked up through the library that needs it.
template <typename Function>
bool look_up(Function*& function, const char* library, const char* name) {
  if (void* handle = function ? nullptr : dlopen(library, RTLD_LAZY | RTLD_NOLOAD)) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    dlclose(handle);
  }
  return function;
}

}  // namespace

int note_launch() {
  if (this_thread().emulated_ops) {
    launched = true;
  } else if (on_stray_launch && !Py_IsFinalizing()) {
    const nb::gil_scoped_acquire gil;
    const nb::error_scope pending;
    nb::handle(on_stray_launch).operator()();
  }
  return 0;
}

void* op_replacement(const Import& import) {
  if (import.name == kWarn && look_up(torch_warn, "libc10.so", import.name))
    return reinterpret_cast<void*>(warn_unless_ours);
  if (import.name == kToPython && look_up(wrap_tensor, "libtorch_python.so", kWrapTensor) &&
      look_up(to_python_object, "libtorch_python.so", import.name))
    return reinterpret_cast<void*>(keeping_numbers);
  return nullptr;
}

void bind_torch_ops(nb::module_& m) {
  m.def("follow_launches", [](nb::handle on_stray) {
    on_stray_launch = on_stray.inc_ref().ptr();
    return to_python_object != nullptr;
  });
  m.def("note_launch", note_launch);
  m.def("enter_op", [] { return !launched && ++this_thread().emulated_ops; });
  m.def("leave_op", [] {
    this_thread().emulated_ops--;
    return std::exchange(launched, false);
  });
  m.def("op_has_launched", [] { return launched; });
  m.def("unwrapped_tensor", unwrapped_tensor);
}

}  // namespace devmem
