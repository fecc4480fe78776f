// Changes function pointers that other libraries hold.
#include <link.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

#include "bind/bindings.hpp"

namespace devmem {
namespace {

// Replaces each copy of `from` in the data of the loaded libraries whose path starts with
// `prefix`: the dynamic linker's slots, and the pointers that Cython modules copy on import.
size_t rebind(nb::bytes prefix, uintptr_t from, uintptr_t to) {
  std::vector<uintptr_t*> slots;
  const std::string_view start(prefix.c_str(), prefix.size());
  auto scan = [&](const dl_phdr_info& library) __attribute__((no_sanitize_address)) {
    if (std::string_view(library.dlpi_name).substr(0, start.size()) != start) return;
    for (int i = 0; i < library.dlpi_phnum; i++) {
      const auto& segment = library.dlpi_phdr[i];
      if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W)) continue;
      const uintptr_t begin = library.dlpi_addr + segment.p_vaddr, end = begin + segment.p_memsz;
      for (uintptr_t at = (begin + 7) & ~uintptr_t{7}; at + 8 <= end; at += 8)
        if (auto* slot = reinterpret_cast<uintptr_t*>(at); *slot == from) slots.push_back(slot);
    }
  };
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* visit) {
        (*static_cast<decltype(scan)*>(visit))(*library);
        return 0;
      },
      &scan);
  for (uintptr_t* slot : slots) overwrite(slot, reinterpret_cast<void*>(to));
  return slots.size();
}

// A file for a patched library. conda's Python is built without os.memfd_create.
int memory_file(const char* name) {
  constexpr unsigned kCloseOnExec = 1;
  if (const long file = syscall(SYS_memfd_create, name, kCloseOnExec); file >= 0) return file;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

}  // namespace

void overwrite(void* where, void* value) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  void* start = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(where) & -page);
  // The backend that is starting then fails, and so its devices are unmeasured.
  if (mprotect(start, page, PROT_READ | PROT_WRITE))
    throw std::system_error(errno, std::generic_category(), "mprotect was refused");
  __atomic_store_n(static_cast<void**>(where), value, __ATOMIC_RELEASE);
}

void bind_patching(nb::module_& m) {
  m.def("rebind", rebind);
  m.def("memory_file", memory_file);
  m.def("read_capsule", [](nb::capsule capsule) {
    return std::pair(reinterpret_cast<uintptr_t>(capsule.data()), std::string(capsule.name()));
  });
  m.def("aim_capsule", [](nb::capsule capsule, uintptr_t address) {
    if (PyCapsule_SetPointer(capsule.ptr(), reinterpret_cast<void*>(address)))
      throw nb::python_error();
  });
}

}  // namespace devmem
