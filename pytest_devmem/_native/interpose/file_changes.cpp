// Asks Python before any library creates, overwrites, renames or removes a file.
// Python's own calls, PyTorch's and HDF5's all reach the C library through the linker's slots.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstring>
#include <map>

#include "bind/bindings.hpp"
#include "compat.hpp"
#include "interpose/imports.hpp"

namespace devmem {
namespace {

std::atomic<PyObject*> listener{nullptr};  // set under the GIL
thread_local bool asking = false;          // The listener's own calls pass.

// False, with errno set, if the listener refuses. `folder` is as in openat.
bool may(const char* change, int folder, const char* path) {
  if (!listener || asking || !path || !Py_IsInitialized() || Py_IsFinalizing()) return true;
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending;
  const nb::object ask = nb::borrow(listener.load());
  if (!ask) return true;
  asking = true;
  PyObject* answer = PyObject_CallFunction(ask.ptr(), "siy", change, folder, path);
  asking = false;
  if (!answer) PyErr_WriteUnraisable(ask.ptr());
  const bool allowed = answer == Py_True;
  Py_XDECREF(answer);
  if (!allowed) errno = EPERM;
  return allowed;
}

bool may_open(int folder, const char* path, int flags) {
  const bool only_reads = (flags & O_ACCMODE) == O_RDONLY && !(flags & (O_CREAT | O_TRUNC));
  if (only_reads) return true;
  if (flags & O_EXCL) return may("create", folder, path);
  return may(flags & O_APPEND && !(flags & O_TRUNC) ? "append" : "write", folder, path);
}

mode_t mode_of(int flags, va_list rest) {
  return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

int open_at(int folder, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_of(flags, rest);
  va_end(rest);
  return may_open(folder, path, flags) ? openat(folder, path, flags, mode) : -1;
}

int open_path(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = mode_of(flags, rest);
  va_end(rest);
  return open_at(AT_FDCWD, path, flags, mode);
}

int create(const char* path, mode_t mode) {
  return open_path(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

FILE* open_stream(const char* path, const char* mode) {
  const bool only_reads = mode[0] == 'r' && !std::strchr(mode, '+');
  const bool allowed = only_reads || may(mode[0] == 'a' ? "append" : "write", AT_FDCWD, path);
  return allowed ? fopen(path, mode) : nullptr;
}

int truncate_path(const char* path, off_t size) {
  return may("write", AT_FDCWD, path) ? truncate(path, size) : -1;
}

int unlink_at(int folder, const char* path, int flags) {
  return flags & AT_REMOVEDIR || may("remove", folder, path) ? unlinkat(folder, path, flags) : -1;
}
int unlink_path(const char* path) { return unlink_at(AT_FDCWD, path, 0); }
int remove_path(const char* path) { return may("remove", AT_FDCWD, path) ? remove(path) : -1; }

int rename_at(int from_folder, const char* from, int to_folder, const char* to) {
  const bool allowed = may("remove", from_folder, from) && may("replace", to_folder, to);
  return allowed ? renameat(from_folder, from, to_folder, to) : -1;
}
int rename_path(const char* from, const char* to) {
  return rename_at(AT_FDCWD, from, AT_FDCWD, to);
}

int make_folder(const char* path, mode_t mode) {
  return may("create", AT_FDCWD, path) ? mkdir(path, mode) : -1;
}

template <typename Function>
void* entry(Function* function) {
  return reinterpret_cast<void*>(function);
}

void watch(const Library& library) {
  static const auto& stand_ins = *new std::map<std::string_view, void*>{
      {"open", entry(open_path)},         {"open64", entry(open_path)},
      {"openat", entry(open_at)},         {"openat64", entry(open_at)},
      {"creat", entry(create)},           {"creat64", entry(create)},
      {"fopen", entry(open_stream)},      {"fopen64", entry(open_stream)},
      {"truncate", entry(truncate_path)}, {"truncate64", entry(truncate_path)},
      {"unlink", entry(unlink_path)},     {"unlinkat", entry(unlink_at)},
      {"rename", entry(rename_path)},     {"renameat", entry(rename_at)},
      {"remove", entry(remove_path)},     {"mkdir", entry(make_folder)}};
  library.visit_imports([&](const Import& import) {
    const auto at = import.foreign ? stand_ins.find(import.name) : stand_ins.end();
    if (at != stand_ins.end()) overwrite(import.slot, at->second);
  });
}

}  // namespace

void bind_file_changes(nb::module_& m) {
  m.def(
      "watch_file_changes",
      [](nb::object ask) {
        if (!ask.is_none()) patch_every_library(watch);
        Py_XDECREF(listener.exchange(ask.is_none() ? nullptr : ask.release().ptr()));
      },
      "ask"_a.none());
}

}  // namespace devmem
