#include "card/card.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace devmem {
namespace {

using std::to_string;

constexpr int kInitializationError = 3, kNoDevice = 100;
constexpr int kReservedNow = 5;  // Then come its peak, the bytes in use, and their peak.

std::string to_text(Dims dims) {
  return "(" + to_string(dims[0]) + ", " + to_string(dims[1]) + ", " + to_string(dims[2]) + ")";
}

std::string dims_problem(const char* what, Dims dims, Dims most) {
  for (int axis = 0; axis < 3; axis++)
    if (!dims[axis] || dims[axis] > most[axis])
      return what + to_text(dims) + ", and must be from (1, 1, 1) to " + to_text(most);
  return {};
}

std::string excess(const char* what, uint64_t amount, uint64_t most) {
  return "it has " + to_string(amount) + what + ", of at most " + to_string(most);
}

}  // namespace

Card::Card(int gpus, uint64_t total, const std::string& path, Occupancy::Room room,
           LaunchLimits limits)
    : occupancy(path, room), total_(total), limits_(limits), pools_(gpus) {}

std::vector<int> Card::listed_gpus() const {
  const int all = static_cast<int>(pools_.size());
  std::vector<int> numbers;
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!listed || listed == disregarded_) {
    for (int number = 0; number < all; number++) numbers.push_back(number);
    return numbers;
  }
  for (char* end = nullptr;; listed = end + 1) {
    const long number = std::strtol(listed, &end, 10);
    // CUDA stops at the first entry that names no device.
    if (end == listed || number < 0 || number >= all) break;
    if (std::count(numbers.begin(), numbers.end(), number)) return {};
    numbers.push_back(static_cast<int>(number));
    while (*end == ' ') end++;
    if (*end != ',') break;
  }
  return numbers;
}

int Card::gpus() {
  return visible_ >= 0 ? visible_.load() : static_cast<int>(listed_gpus().size());
}

int Card::physical(int device) const {
  return (visible_ >= 0 ? physical_ : listed_gpus()).at(device);
}

int Card::initialise() {
  if (visible_ >= 0) return obstacle_;
  const std::lock_guard guard(mutex_);
  if (visible_ < 0) {
    physical_ = listed_gpus();
    if (physical_.empty()) obstacle_ = kNoDevice;
    visible_ = static_cast<int>(physical_.size());
  }
  return obstacle_;
}

void Card::after_fork() {
  if (visible_ > 0) obstacle_ = kInitializationError;
  occupancy.after_fork();
}

void Card::add_to_pool(int device, int64_t bytes) {
  const std::lock_guard guard(mutex_);
  auto& [reserved, most_reserved, used, most_used] = pools_.at(device);
  reserved = used += bytes;
  most_reserved = std::max(most_reserved, reserved);
  most_used = std::max(most_used, used);
}

std::optional<uint64_t> Card::pool_bytes(size_t device, int attribute) {
  const std::lock_guard guard(mutex_);
  const size_t index = attribute - kReservedNow;
  return device < pools_.size() && index < 4 ? std::optional(pools_[device][index]) : std::nullopt;
}

void Card::reset_pool_peak(size_t device, int attribute) {
  const std::lock_guard guard(mutex_);
  const size_t index = attribute - kReservedNow;
  if (device < pools_.size() && (index == 1 || index == 3))
    pools_[device][index] = pools_[device][index - 1];
}

// A room that is smaller than the card leaves its total as it is, as another program would.
std::pair<uint64_t, uint64_t> Card::free_and_total() {
  const uint64_t limit = occupancy.room().bytes, room = limit ? limit : total_;
  const uint64_t held = occupancy.held(physical(simulated_device), true)[0];
  return {room - std::min(room, held), std::max(room, total_)};
}

void Card::add(const Allocation& allocation) {
  const std::lock_guard guard(mutex_);
  allocations_.insert_or_assign(allocation.start, allocation);
}

// The address above all that is in the range, or 0 if `size` bytes do not fit there.
uint64_t Card::top_of(Range range, uint64_t size) const {
  constexpr uint64_t kAlignment = 2 << 20;  // as a card's large pages
  uint64_t start = (range.start + kAlignment - 1) & -kAlignment;
  if (auto top = allocations_.lower_bound(range.end); top != allocations_.begin()) {
    const Allocation& below = (--top)->second;
    if (range.has(below.start)) start = (below.start + below.size + kAlignment) & -kAlignment;
  }
  return start < range.end && size <= range.end - start ? start : 0;
}

uint64_t Card::place(uint64_t size, int device) {
  const std::lock_guard guard(mutex_);
  uint64_t start = top_of(backed_, size);
  if (!start || mprotect(reinterpret_cast<void*>(start), size, PROT_READ | PROT_WRITE))
    start = top_of(kBare, size);
  if (start) allocations_[start] = {start, size, device, kDevice};
  return start;
}

std::optional<Card::Allocation> Card::remove(uint64_t start) {
  const std::lock_guard guard(mutex_);
  auto node = allocations_.extract(start);
  if (!node) return std::nullopt;
  // The pages stay accessible, since a graph that outlives its memory may still be replayed.
  if (backed_.has(start))
    madvise(reinterpret_cast<void*>(start), node.mapped().size, MADV_DONTNEED);
  return node.mapped();
}

std::optional<Card::Allocation> Card::find(uint64_t address) {
  const std::lock_guard guard(mutex_);
  auto above = allocations_.upper_bound(address);
  if (above == allocations_.begin()) return std::nullopt;
  const Allocation& below = (--above)->second;
  return address - below.start < below.size ? std::optional(below) : std::nullopt;
}

std::vector<Card::Allocation> Card::placed() {
  const std::lock_guard guard(mutex_);
  std::vector<Allocation> found;
  for (const Range range : {backed_, kBare}) {
    const auto end = allocations_.lower_bound(range.end);
    for (auto at = allocations_.lower_bound(range.start); at != end; ++at)
      found.push_back(at->second);
  }
  return found;
}

bool Card::request_shared(uint64_t kernel, int64_t bytes, uint32_t static_shared) {
  if (bytes < 0 || bytes > int64_t{limits_.shared_bytes_on_request} - static_shared) return false;
  const std::lock_guard guard(mutex_);
  requested_shared_[kernel] = bytes;
  return true;
}

uint64_t Card::most_dynamic_shared(uint64_t kernel, uint32_t static_shared) {
  const std::lock_guard guard(mutex_);
  if (const auto at = requested_shared_.find(kernel); at != requested_shared_.end())
    return at->second;
  return limits_.shared_bytes - std::min(limits_.shared_bytes, static_shared);
}

std::string Card::launch_problem(uint64_t kernel, const LaunchShape& shape) {
  const auto& [grid, block, dynamic_shared, static_shared, kernels_threads] = shape;
  if (auto text = dims_problem("its grid is ", grid, limits_.grid); !text.empty()) return text;
  if (auto text = dims_problem("its block is ", block, limits_.block); !text.empty()) return text;
  const uint32_t threads = block[0] * block[1] * block[2];
  if (const uint32_t most = std::min(limits_.threads, kernels_threads); threads > most)
    return excess(" threads in a block", threads, most);
  if (static_shared > limits_.shared_bytes)
    return excess(" B of static shared memory", static_shared, limits_.shared_bytes);
  if (!dynamic_shared) return {};
  const uint64_t most = most_dynamic_shared(kernel, static_shared);
  return dynamic_shared > most ? excess(" B of dynamic shared memory", dynamic_shared, most) : "";
}

}  // namespace devmem
