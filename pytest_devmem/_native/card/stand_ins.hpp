// C functions that stand in for NVIDIA's, chosen by name from rules that Python gives.
#pragma once

#include <Python.h>

#include <string>

#include "card/card.hpp"

namespace devmem {

// Every one of NVIDIA's libraries takes this status for an error.
constexpr int kFailure = 1;

struct StandIn {
  enum class Kind { keep, unsimulated, succeed, launch, write, handle, python, native };
  Kind kind;
  intptr_t value = 0;  // the index of the pointer to write to, or a native function
  // The bytes to write. For Python, a letter per argument: `i` for 32 bits, `p` for 64.
  std::string data = {};
  PyObject* function = nullptr;  // For an unsimulated call, it is given the name.
};

// `pattern` is a name, or a pattern for fnmatch. The last rule that matches a name decides.
void add_stand_in(std::string pattern, StandIn stand_in);

// The function to call in place of `name`, or null if the real one stays.
void* stand_in_for(const char* name);

// Adds the rules for the calls that need only `card`.
void add_runtime_stand_ins(Card& card);

// The card of the rules above.
Card& attached_card();

// Applies the rules to PyTorch's libraries in `folder`, and to every extension of them, now or
// later. `lend` gets the address of other device memory whenever a tensor is made to share it.
void attach_to_torch(std::string folder, PyObject* lend);

// Applies the rules to the libraries that were loaded since the last call.
void attach_new_libraries();

// An exception cannot pass through a C function. A stand-in that raises returns kFailure, which
// PyTorch turns into an error of its own, and the exception waits to take that error's place.
void defer_error();
PyObject* take_deferred_error();  // a new reference, or null
// Call it with the GIL, when a call into a library has failed.
void prefer_deferred_error();

}  // namespace devmem
