#include "interpose/imports.hpp"

#include <link.h>

namespace devmem {

std::vector<Library> Library::loaded() {
  std::vector<Library> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        for (int i = 0; i < info->dlpi_phnum; i++) {
          if (info->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
          Library& library = static_cast<std::vector<Library>*>(found)->emplace_back();
          library.path_ = info->dlpi_name;
          library.base_ = info->dlpi_addr;
          library.dynamic_ = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
        }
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
