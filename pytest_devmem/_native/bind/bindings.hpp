// Each part of the module adds its own Python names.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ledger/records.hpp"

namespace devmem {

namespace nb = nanobind;
using namespace nb::literals;

void bind_bfc(nb::module_& m);
void bind_attribution(nb::module_& m);
void bind_ledger(nb::module_& m);
void bind_windows(nb::module_& m);
void bind_recorder(nb::module_& m);
void bind_op_hooks(nb::module_& m);
void bind_host_memory(nb::module_& m);
void bind_native_memory(nb::module_& m);
void bind_cupy_allocator(nb::module_& m);
void bind_torch_allocator(nb::module_& m);
void bind_modules(nb::module_& m);
void bind_torch_calls(nb::module_& m);
void bind_trampolines(nb::module_& m);
void bind_packing(nb::module_& m);
void bind_patching(nb::module_& m);
void bind_emulation(nb::module_& m);
void bind_file_changes(nb::module_& m);
void bind_torch_ops(nb::module_& m);
void bind_card(nb::module_& m);

nb::object to_python(const Shape& shape);  // None for memory that is no array
nb::object to_python(const Amount& amount);
nb::object to_python(const OpTotals& totals);

struct Usage;
nb::list guesses_of(const Usage& usage);

class Recorder;
nb::tuple build_trace(const Recorder& recorder, Device device, nb::handle step_type,
                      nb::handle use_type, nb::handle buffer_type, nb::handle describe_step,
                      nb::handle describe_origin);

// Tells a dry run that an allocator has given up on a request. `error` is CuPy's exception, and
// null for PyTorch's. It takes the GIL, so no allocator's lock may be held.
void report_refusal(const Amount& size, nb::handle error = {});

inline Device checked_device(int device) {
  if (device < 0 || device >= kDevices) throw nb::value_error("at most 63 GPUs are supported");
  return static_cast<Device>(device);
}

// Stores a pointer into a library's tables, which may lie in read-only pages.
void overwrite(void* where, void* value);

}  // namespace devmem
