// A window's ops, for Python. `op_name` turns a name's number into its text, and several numbers
// can have the same text. If it is None, no ops are given.
#pragma once

#include "bind/bindings.hpp"

namespace devmem {

void define_op_rows(nb::module_& m);

// One row for each text, those that allocated the most first.
nb::list op_rows(const Usage& usage, nb::handle op_name);

}  // namespace devmem
