#include "interpose/imports.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "bind/bindings.hpp"

namespace devmem {
namespace {

struct Patcher {
  void (*patch)(const Library&);
  std::set<std::pair<uintptr_t, std::string>> seen = {};
  uint64_t loads = 0;
};
auto& patchers = *new std::vector<Patcher>;  // under the GIL

// Python calls this as soon as it has loaded an extension, and before any of its code runs.
void* find_function(void* library, const char* name) {
  try {
    patch_new_libraries();
  } catch (const std::exception&) {
    return nullptr;  // The import fails, since the extension could not be watched.
  }
  return dlsym(library, name);
}

void watch_for_extensions(const Library& library) {
  if (!library.is_python()) return;
  library.visit_imports([](const Import& import) {
    if (import.foreign && !std::strcmp(import.name, "dlsym"))
      overwrite(import.slot, reinterpret_cast<void*>(find_function));
  });
}

}  // namespace

void patch_every_library(void (*patch)(const Library&)) {
  for (const auto each : {watch_for_extensions, patch})
    if (std::none_of(patchers.begin(), patchers.end(),
                     [&](auto& one) { return one.patch == each; }))
      patchers.push_back({each});
  patch_new_libraries();
}

void patch_new_libraries() {
  const uint64_t loads = Library::loads();
  for (Patcher& patcher : patchers) {
    if (patcher.loads == loads) continue;
    for (const Library& library : Library::loaded()) {
      const std::pair identity(library.base(), library.path());
      if (patcher.seen.count(identity) || library.contains(reinterpret_cast<void*>(find_function)))
        continue;
      patcher.patch(library);
      patcher.seen.insert(identity);
    }
    patcher.loads = loads;
  }
}

void* definition_of(const char* name) {
  void* const found = dlsym(RTLD_DEFAULT, name);
  Dl_info place;
  ElfW(Sym)* symbol = nullptr;
  dladdr1(found, &place, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT);
  if (!symbol || symbol->st_shndx != SHN_UNDEF) return found;
  for (const Library& library : Library::loaded()) {
    void* const handle = dlopen(library.path().c_str(), RTLD_LAZY | RTLD_NOLOAD);
    void* const its_own = handle && !library.path().empty() ? dlsym(handle, name) : nullptr;
    if (library.contains(its_own)) return its_own;
  }
  return nullptr;
}

std::vector<Library> Library::loaded() {
  std::vector<Library> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        Library library;
        for (int i = 0; i < info->dlpi_phnum; i++) {
          const auto& segment = info->dlpi_phdr[i];
          const uintptr_t start = info->dlpi_addr + segment.p_vaddr;
          if (segment.p_type == PT_DYNAMIC) library.dynamic_ = start;
          if (segment.p_type != PT_LOAD) continue;
          library.start_ = std::min(library.start_, start);
          library.end_ = std::max<uintptr_t>(library.end_, start + segment.p_memsz);
        }
        library.path_ = info->dlpi_name;
        library.base_ = info->dlpi_addr;
        if (library.dynamic_) static_cast<std::vector<Library>*>(found)->push_back(library);
        return 0;
      },
      &libraries);
  return libraries;
}

uint64_t Library::loads() {
  uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* result) {
        *static_cast<uint64_t*>(result) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

uintptr_t Library::value(int64_t tag) const {
  for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(dynamic_); entry->d_tag; entry++)
    if (entry->d_tag == tag) return entry->d_un.d_val;
  return 0;
}

// The loader adds the base to these entries, unless their section is read-only.
uintptr_t Library::address(int64_t tag) const {
  const uintptr_t stored = value(tag);
  return stored && stored < base_ ? stored + base_ : stored;
}

bool Library::needs(std::string_view soname) const {
  const auto* strings = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(dynamic_); entry->d_tag; entry++)
    if (entry->d_tag == DT_NEEDED && soname == strings + entry->d_un.d_val) return true;
  return false;
}

void Library::visit_imports(const std::function<void(const Import&)>& visit) const {
  const auto* strings = reinterpret_cast<const char*>(address(DT_STRTAB));
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto visit_table = [&](int64_t table, int64_t size, size_t first) {
    const auto* relocations = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (size_t i = first, count = value(size) / sizeof(Elf64_Rela); i < count; i++) {
      const Elf64_Rela& relocation = relocations[i];
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      const int type = ELF64_ST_TYPE(symbol.st_info);
      if (!symbol.st_name || relocation.r_addend || (type != STT_FUNC && type != STT_NOTYPE))
        continue;
      visit({strings + symbol.st_name, reinterpret_cast<void**>(base_ + relocation.r_offset),
             symbol.st_shndx == SHN_UNDEF});
    }
  };
  visit_table(DT_RELA, DT_RELASZ, value(DT_RELACOUNT));  // The first ones name no symbol.
  visit_table(DT_JMPREL, DT_PLTRELSZ, 0);
}

}  // namespace devmem
