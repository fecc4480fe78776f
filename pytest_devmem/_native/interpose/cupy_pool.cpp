// Keeps the methods of CuPy's MemoryPool true while a BFC holds some of the pool's blocks.
//
// The C function behind each method is changed, so that a bound method that the user took earlier
// is covered too, and `pool.malloc` still compares equal to the current allocator.
#include "interpose/cupy_pool.hpp"

#include <array>

#include "pool/arenas.hpp"

namespace devmem {
namespace {

// On the supported ABIs this fits every convention: arguments that were not passed go unused.
using Method = PyObject* (*)(PyObject*, void*, void*, void*);

struct Watched {
  const char* name;
  int idle;  // how the result counts the idle bytes of the BFC's regions: +1, -1 or not at all
  Method original = nullptr;
};

std::array<Watched, 6> watched = {{{"malloc", 0},
                                   {"free_all_blocks", 0},
                                   {"free_all_free", 0},
                                   {"n_free_blocks", 0},
                                   {"used_bytes", -1},
                                   {"free_bytes", +1}}};
constexpr size_t kMalloc = 0;
int (*current_device)(int);

PyObject* corrected(PyObject* bytes, PyObject* pool, int sign) {
  const nb::object counted = nb::steal(bytes);
  const int device = current_device(0);
  if (PyErr_Occurred()) return nullptr;
  return PyLong_FromSize_t(PyLong_AsSize_t(bytes) + sign * Arenas::idle_bytes(pool, device));
}

template <size_t I>
PyObject* call_watched(PyObject* pool, void* a, void* b, void* c) {
  if (!Arenas::growing) Arenas::release_free_regions_of(pool);
  const auto call = [&] { return watched[I].original(pool, a, b, c); };
  PyObject* result = I == kMalloc ? book_direct(call) : call();
  return result && watched[I].idle ? corrected(result, pool, watched[I].idle) : result;
}

template <size_t... I>
constexpr auto make_replacements(std::index_sequence<I...>) {
  return std::array<Method, sizeof...(I)>{call_watched<I>...};
}

}  // namespace

bool watch_pool_methods(nb::handle pool_type, int (*device)(int)) {
  std::vector<PyMethodDef*> methods;
  for (const Watched& entry : watched) {
    const nb::object method = nb::getattr(pool_type, entry.name, nb::none());
    if (!Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) return false;
    methods.push_back(reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method);
  }
  current_device = device;
  const auto replacements = make_replacements(std::make_index_sequence<watched.size()>());
  for (size_t i = 0; i < watched.size(); i++) {
    watched[i].original = reinterpret_cast<Method>(reinterpret_cast<void*>(methods[i]->ml_meth));
    overwrite(&methods[i]->ml_meth, reinterpret_cast<void*>(replacements[i]));
  }
  return true;
}

}  // namespace devmem
