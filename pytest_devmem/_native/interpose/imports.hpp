// The slots through which loaded libraries call functions, found by the functions' names.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace devmem {

struct Import {
  const char* name;
  void** slot;   // `overwrite` changes it
  bool foreign;  // Another library defines the function.
};

// A loaded shared library.
class Library {
 public:
  static std::vector<Library> loaded();
  // Rises whenever a library is loaded. It is cheap enough to ask at every call.
  static uint64_t loads();

  const std::string& path() const { return path_; }
  std::string_view file() const { return std::string_view(path_).substr(path_.rfind('/') + 1); }
  uintptr_t base() const { return base_; }
  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - start_ < end_ - start_;
  }
  bool is_python() const { return path_.empty() || file().rfind("libpython", 0) == 0; }
  bool needs(std::string_view soname) const;
  void visit_imports(const std::function<void(const Import&)>& visit) const;

 private:
  uintptr_t value(int64_t tag) const;
  uintptr_t address(int64_t tag) const;

  std::string path_;
  uintptr_t base_ = 0, dynamic_ = 0, start_ = UINTPTR_MAX, end_ = 0;
};

// Calls `patch` once for each library but our own: now for those that are loaded, and for later
// ones before Python runs any of their code. It needs the GIL.
void patch_every_library(void (*patch)(const Library&));
// Catches up on the libraries that native code has loaded by itself. It needs the GIL.
void patch_new_libraries();

// The function that the loader binds a name to. Taking its address may instead give a stub in the
// main program, which jumps through that program's own slot.
void* definition_of(const char* name);

}  // namespace devmem
