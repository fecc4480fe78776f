// A window's ops as Python shows them: one for each name, those that allocated the most first.
// `op_name` turns a name's number into its text. Several numbers can have the same text.
// If it is None, no ops are given.
#pragma once

#include "bind/bindings.hpp"

namespace devmem {

void define_op_rows(nb::module_& m);

nb::list op_rows(const Usage& usage, nb::handle op_name);

// The same ops, each made by `make_op` from the keyword arguments of an `OpResult`.
nb::tuple op_results(const Usage& usage, nb::handle op_name, nb::handle make_op);

}  // namespace devmem
