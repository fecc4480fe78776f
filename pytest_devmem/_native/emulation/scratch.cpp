#include "emulation/scratch.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace devmem::emulation {
namespace {

constexpr size_t kGap = 1 << 20;
constexpr size_t kParameterBytes = 32 << 10;
constexpr size_t kSharedWindow = (size_t{1} << 32) + kGap;
constexpr size_t kLocalWindow = (size_t{512} << 20) + kGap;  // 512 KiB for each of 1,024 threads
constexpr size_t kStackBytes = 1 << 20;
constexpr size_t kInnerBytes = kGap + kSharedWindow + kLocalWindow + kStackBytes + kGap;
// Beyond the reach of any 32-bit index. It shrinks if the process may not map that much.
constexpr size_t kWidestMargin = size_t{1} << 38;
// A card rounds shared and local memory up, so a read just past the end does not fault there.
constexpr size_t kSlack = 1024;
// The coarsest step in which a card hands out shared memory.
constexpr size_t kSharedUnit = 256;
constexpr std::byte kUntouched{0xA5};
// Above this size, local memory is not kept for the next launch.
constexpr size_t kKeptLocalBytes = 1 << 20;

}  // namespace

Scratch::Scratch() {
  size_t margin = kWidestMargin;
  for (;; margin /= 8) {
    if (margin < kGap) throw std::bad_alloc();
    mapping_size_ = kInnerBytes + 2 * margin;
    void* start =
        mmap(nullptr, mapping_size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mapping_ = static_cast<std::byte*>(start);
    if (start != MAP_FAILED) break;
  }
  // `isspacep` relies on this order.
  parameters_.start = mapping_ + margin;
  shared_.start = parameters_.start + kGap;
  locals_.start = shared_.start + kSharedWindow;
  stack_.start = locals_.start + kLocalWindow;
}

Scratch::~Scratch() { munmap(mapping_, mapping_size_); }

void Scratch::Part::resize(size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  bytes = (bytes + page - 1) / page * page;
  if (bytes > size && mprotect(start + size, bytes - size, PROT_READ | PROT_WRITE))
    throw std::bad_alloc();
  if (bytes < size) mprotect(start + bytes, size - bytes, PROT_NONE);
  size = bytes;
}

void Scratch::lend(Launch& launch, size_t shared_bytes, size_t local_bytes) {
  if (locals_.size > kKeptLocalBytes) madvise(locals_.start, locals_.size, MADV_DONTNEED);
  parameters_.resize(kParameterBytes);
  const size_t granted = (shared_bytes + kSharedUnit - 1) / kSharedUnit * kSharedUnit;
  shared_bytes = shared_bytes ? (shared_bytes + 2 * kSlack - 1) / kSlack * kSlack : 0;
  shared_.resize(shared_bytes);
  locals_.resize(local_bytes + kSlack);
  stack_.resize(kStackBytes);
  launch.parameters = parameters_.start;
  // It ends with its last page, so that using more than the launch asked for faults.
  launch.shared = shared_.start + shared_.size - shared_bytes;
  slack_size_ = shared_bytes - granted;
  std::fill_n(shared_.start + shared_.size - slack_size_, slack_size_, kUntouched);
  launch.locals = locals_.start;
  launch.stack = stack_.start;
  launch.stack_end = stack_.start + kStackBytes;
}

bool Scratch::wrote_past_shared() const {
  const std::byte* end = shared_.start + shared_.size;
  return std::any_of(end - slack_size_, end, [](std::byte each) { return each != kUntouched; });
}

bool Scratch::in_shared_window(uintptr_t address) const {
  return address - reinterpret_cast<uintptr_t>(shared_.start) < kSharedWindow;
}

}  // namespace devmem::emulation
