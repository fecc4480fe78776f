// The large blocks that native code takes from malloc and its kin.
#pragma once

#include "attribution/threads.hpp"

namespace devmem {

constexpr size_t kLeastNativeBytes = 64 << 10;

// Runs an allocator whose block is booked by its caller, so that it does not count twice.
template <typename Allocate>
void* unbooked(size_t size, Allocate allocate) {
  if (size < kLeastNativeBytes / 2) return allocate();  // An allocator may add some padding.
  Thread& thread = this_thread();
  const bool was = std::exchange(thread.in_allocator, true);
  void* const data = allocate();
  thread.in_allocator = was;
  return data;
}

// Ends the block that starts at the address, if there is one.
void forget_native_block(uint64_t address);

}  // namespace devmem
