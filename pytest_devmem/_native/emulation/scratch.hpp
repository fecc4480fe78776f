// The memory that a kernel has besides its arrays: parameters, shared memory and local memory.
#pragma once

#include "emulation/abi.hpp"

namespace devmem::emulation {

// One mapping, in which inaccessible space surrounds each part. A wrong index into shared or
// local memory therefore faults, and cannot reach the host's data.
class Scratch {
 public:
  static constexpr size_t kMostSharedBytes = 1 << 20;

  Scratch();  // throws std::bad_alloc
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Sets the launch's pointers, and makes that much shared and local memory accessible.
  void lend(Launch& launch, size_t shared_bytes, size_t local_bytes);

  // Whether the last launch wrote just past its shared memory, where a read does not fault.
  bool wrote_past_shared() const;

  // Whether the address is within reach of an offset into shared memory.
  bool in_shared_window(uintptr_t address) const;

 private:
  // Address space, of which the first `size` bytes are accessible.
  struct Part {
    std::byte* start = nullptr;
    size_t size = 0;
    void resize(size_t bytes);
  };

  std::byte* mapping_;
  size_t mapping_size_, slack_size_ = 0;
  Part parameters_, shared_, locals_, stack_;
};

}  // namespace devmem::emulation
