// Python's view of the simulated cards, and of the stand-ins that PyTorch calls.
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <nanobind/stl/array.h>

#include <cstring>
#include <unordered_map>

#include "bind/rows.hpp"
#include "card/stand_ins.hpp"
#include "interpose/imports.hpp"

namespace devmem {
namespace {

RowType allocation_row, record_row;

nb::object to_row(const Card::Allocation& found) {
  return allocation_row(found.start, found.size, found.device, static_cast<int>(found.kind));
}

void add_rule(std::string pattern, StandIn::Kind kind, intptr_t value, nb::bytes data,
              nb::handle function) {
  add_stand_in(std::move(pattern),
               {kind, value, std::string(data.c_str(), data.size()), function.inc_ref().ptr()});
}

// The exported functions that this thread is in, innermost first, as one text of mangled names.
std::string native_callers() {
  // Each search goes through all of a library's symbols, and PyTorch has tens of thousands.
  static auto& known = *new std::unordered_map<void*, std::string>;
  void* addresses[64];
  std::string names;
  for (int i = 0, count = backtrace(addresses, std::size(addresses)); i < count; i++) {
    const auto [at, fresh] = known.try_emplace(addresses[i]);
    if (Dl_info info; fresh && dladdr(addresses[i], &info) && info.dli_sname)
      at->second = std::string(info.dli_sname) + ' ';
    names += at->second;
  }
  return names;
}

// CuPy asks for the current device at every allocation, so its entry is native.
const Card* cupys_card = nullptr;
PyObject* refuse = nullptr;  // raises CuPy's error for a status

int get_simulated_device(int) {
  if (!cupys_card->obstacle()) return simulated_device;
  Py_XDECREF(PyObject_CallFunction(refuse, "i", cupys_card->obstacle()));
  return -1;
}

// CuPy's CUB has a runtime of its own, which must find no real card to write to. So the real
// driver is told that none is visible, whatever the rest of the process sees.
char* variable_for_driver(const char* name) {
  static char none[] = "";
  return std::strcmp(name, "CUDA_VISIBLE_DEVICES") ? std::getenv(name) : none;
}

// False if there is a driver, and it could not be told.
bool hide_real_gpus() {
  link_map* driver = nullptr;
  void* const handle = dlopen("libcuda.so.1", RTLD_NOW);
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &driver)) return !handle;
  bool told = false;
  for (const Library& library : Library::loaded()) {
    if (!library.contains(driver->l_ld)) continue;
    library.visit_imports([&](const Import& import) {
      const std::string_view name = import.name;
      if (name != "getenv" && name != "secure_getenv") return;
      overwrite(import.slot, reinterpret_cast<void*>(variable_for_driver));
      told = true;
    });
  }
  return told;
}

}  // namespace

void bind_card(nb::module_& m) {
  m.def("simulated_device", [] { return simulated_device; });
  m.def("set_simulated_device", [](int device) { simulated_device = device; });
  m.def("simulated_device_entry", [](nb::handle card, nb::handle raise) {
    cupys_card = &nb::cast<Card&>(card.inc_ref());
    refuse = raise.inc_ref().ptr();
    return reinterpret_cast<uintptr_t>(get_simulated_device);
  });
  m.def("hide_real_gpus", hide_real_gpus);
  m.def("new_handle", new_handle);

  allocation_row.define(m, "AllocationRow", "start size device kind");
  nb::class_<Streams>(m, "Streams", nb::is_final())
      .def("create", &Streams::create)
      .def("destroy", &Streams::destroy)
      .def("settings", &Streams::settings)
      .def("begin_capture", &Streams::begin_capture)
      .def("end_capture", &Streams::end_capture)
      .def("graph_of", &Streams::graph_of)
      .def("capture_status", &Streams::capture_status)
      .def("record", &Streams::record)
      .def("wait", &Streams::wait)
      .def("forget_event", &Streams::forget_event)
      .def("admit", &Streams::admit)
      .def("check_unsafe_call", &Streams::check_unsafe_call)
      .def("check_not_captured", &Streams::check_not_captured)
      .def("check_event_read", &Streams::check_event_read)
      .def("query_stream", &Streams::query_stream)
      .def("query_event", &Streams::query_event)
      .def("synchronize_stream", &Streams::synchronize_stream)
      .def("synchronize_event", &Streams::synchronize_event)
      .def("synchronize_device", &Streams::synchronize_device)
      .def("stall", [](Streams& self, uint64_t stream) { self.backlog.stall(stream); });
  nb::class_<LaunchLimits>(m, "LaunchLimits", nb::is_final())
      .def(nb::init<Dims, Dims, uint32_t, uint32_t, uint32_t>(), "grid"_a, "block"_a, "threads"_a,
           "shared_bytes"_a, "shared_bytes_on_request"_a);
  using Room = Occupancy::Room;
  nb::class_<Room>(m, "Room", nb::is_final())
      .def(nb::init<uint64_t, Bounds>(), "bytes"_a, "context"_a)
      .def_ro("bytes", &Room::bytes)
      .def_ro("context", &Room::context);
  record_row.define(m, "RecordRow", "fullest refused refused_pid");
  nb::class_<Occupancy>(m, "Occupancy", nb::is_final())
      .def_prop_ro("path", &Occupancy::path)
      .def_prop_rw("room", &Occupancy::room, &Occupancy::set_room)
      .def("set_extra", &Occupancy::set_extra)
      .def("held", &Occupancy::held)
      .def("note_refusal", &Occupancy::note_refusal)
      .def("forget_idle_contexts", &Occupancy::forget_idle_contexts)
      .def("take_record", [](Occupancy& self, int gpu) {
        const auto [fullest, refused, refused_pid] = self.take_record(gpu);
        return record_row(fullest, refused, refused_pid);
      });
  nb::class_<Card>(m, "SharedCard", nb::is_final())
      .def(nb::init<int, uint64_t, const std::string&, Room, LaunchLimits>(), "gpus"_a, "total"_a,
           "path"_a, "room"_a, "limits"_a)
      .def_ro("streams", &Card::streams)
      .def_ro("occupancy", &Card::occupancy)
      .def("physical", &Card::physical)
      .def_prop_ro("gpus", &Card::gpus)
      .def("initialise", &Card::initialise)
      .def("obstacle", &Card::obstacle)
      .def("disregard", &Card::disregard)
      .def("after_fork", &Card::after_fork)
      .def("add_to_pool", &Card::add_to_pool)
      .def("pool_bytes", &Card::pool_bytes)
      .def("reset_pool_peak", &Card::reset_pool_peak)
      .def("charge", &Card::charge)
      .def("refund", &Card::refund)
      .def("add", [](Card& self, uint64_t start, uint64_t size, int device,
                     int kind) { self.add({start, size, device, static_cast<Card::Kind>(kind)}); })
      .def("remove", [](Card& self, uint64_t start) { self.remove(start); })
      .def("find",
           [](Card& self, uint64_t address) {
             const auto found = self.find(address);
             return found ? to_row(*found) : nb::none();
           })
      .def("placed", [](Card& self) { return rows(self.placed(), to_row); })
      .def("back_with", &Card::back_with)
      .def("free_and_total", &Card::free_and_total)
      .def("request_shared", &Card::request_shared)
      .def("most_dynamic_shared", &Card::most_dynamic_shared)
      .def("launch_problem", [](Card& self, uint64_t kernel, Dims grid, Dims block,
                                uint64_t dynamic_shared, uint32_t static_shared, uint32_t threads) {
        return self.launch_problem(kernel, {grid, block, dynamic_shared, static_shared, threads});
      });

  using Kind = StandIn::Kind;
  nb::enum_<Kind>(m, "StandInKind")
      .value("keep", Kind::keep)
      .value("unsimulated", Kind::unsimulated)
      .value("succeed", Kind::succeed)
      .value("launch", Kind::launch)
      .value("write", Kind::write)
      .value("handle", Kind::handle)
      .value("python", Kind::python);
  m.def("add_stand_in", add_rule, "pattern"_a, "kind"_a, "value"_a, "data"_a, "function"_a.none());
  m.def("add_runtime_stand_ins",
        [](nb::handle card) { add_runtime_stand_ins(nb::cast<Card&>(card.inc_ref())); });
  m.def("attach_to_torch", [](nb::bytes folder, nb::handle lend) {
    attach_to_torch({folder.c_str(), folder.size()}, lend.ptr());
  });
  m.def("take_deferred_error", [] {
    PyObject* error = take_deferred_error();
    return error ? nb::steal(error) : nb::none();
  });
  m.def("native_callers", native_callers);
}

}  // namespace devmem
