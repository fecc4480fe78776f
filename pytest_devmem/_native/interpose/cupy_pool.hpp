#pragma once

#include <functional>

#include "bind/bindings.hpp"

namespace devmem {

// From now on, a BFC's free regions go back to their pool before that pool allocates, frees or
// counts its blocks. False, with nothing changed, if this CuPy's methods cannot be reached.
bool watch_pool_methods(nb::handle pool_type, int (*device)(int));

// Runs a pool's `malloc`, and books its result unless that is on its way to an array.
PyObject* book_direct(const std::function<PyObject*()>& allocate);

}  // namespace devmem
