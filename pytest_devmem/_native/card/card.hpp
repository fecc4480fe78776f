// What CuPy and PyTorch share of the simulated cards: memory, streams and the limits of launches.
// PyTorch asks for these under its allocator's lock, where waiting for the GIL could deadlock.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "card/occupancy.hpp"
#include "card/streams.hpp"

namespace devmem {

// PyTorch's device memory gets these addresses where it has no memory behind it.
constexpr uint64_t kTorchBase = uint64_t{1} << 59, kTorchEnd = uint64_t{1} << 60;

using Dims = std::array<uint32_t, 3>;

struct LaunchLimits {
  Dims grid, block;
  uint32_t threads, shared_bytes;
  uint32_t shared_bytes_on_request;  // for a kernel that has asked for more
};

struct LaunchShape {
  Dims grid, block;
  uint64_t dynamic_shared;
  // Only a compiled kernel tells these.
  uint32_t static_shared = 0, most_threads = UINT32_MAX;
};

class Card {
 public:
  // The values are those of cudaMemoryType.
  enum Kind : int { kPinned = 1, kDevice = 2, kManaged = 3 };
  struct Allocation {
    uint64_t start, size;
    int device;
    Kind kind;
  };

  // `total` is the memory that each GPU reports. `path` and `room` are as for `Occupancy`.
  Card(int gpus, uint64_t total, const std::string& path, Occupancy::Room room,
       LaunchLimits limits);

  // CUDA reads CUDA_VISIBLE_DEVICES at its first use, and then refuses any child that is forked.
  // These two give its status.
  int initialise();
  int obstacle() const { return obstacle_.load(std::memory_order_relaxed); }
  int gpus();  // the visible ones, as of now if CUDA has not been used
  // This value of the variable was meant for real cards, and hides no simulated one.
  void disregard(std::string visible) { disregarded_ = std::move(visible); }
  void after_fork();

  // The number that `occupancy` knows a visible device by.
  int physical(int device) const;
  // Counts bytes against a card's capacity. Returns false if they do not fit.
  bool charge(int device, uint64_t bytes) { return occupancy.charge(physical(device), bytes); }
  void refund(int device, uint64_t bytes) { occupancy.refund(physical(device), bytes); }
  std::pair<uint64_t, uint64_t> free_and_total();  // of the current device

  // The pool of cudaMallocAsync. `attribute` is a cudaMemPoolAttr, and only some count bytes.
  void add_to_pool(int device, int64_t bytes);
  std::optional<uint64_t> pool_bytes(size_t device, int attribute);
  void reset_pool_peak(size_t device, int attribute);

  // The addresses in use. These calls charge nothing.
  void add(const Allocation& allocation);
  // Gives PyTorch's allocations pages from this inaccessible mapping, for as long as they fit.
  void back_with(uint64_t start, uint64_t end) { backed_ = {start, end}; }
  uint64_t place(uint64_t size, int device);  // in PyTorch's ranges; 0 if those are full
  bool is_placed(uint64_t address) const { return backed_.has(address) || kBare.has(address); }
  std::optional<Allocation> remove(uint64_t start);
  std::optional<Allocation> find(uint64_t address);
  std::vector<Allocation> placed();

  // Lets a kernel have this much dynamic shared memory. Returns false if the card has less.
  bool request_shared(uint64_t kernel, int64_t bytes, uint32_t static_shared);
  uint64_t most_dynamic_shared(uint64_t kernel, uint32_t static_shared);
  // Why a card would refuse the launch, or nothing if it would not.
  std::string launch_problem(uint64_t kernel, const LaunchShape& shape);

  Streams streams;
  Occupancy occupancy;

 private:
  struct Range {
    uint64_t start, end;
    bool has(uint64_t address) const { return start <= address && address < end; }
  };
  static constexpr Range kBare{kTorchBase, kTorchEnd};

  std::vector<int> listed_gpus() const;
  uint64_t top_of(Range range, uint64_t size) const;

  Range backed_{0, 0};
  std::mutex mutex_;
  const uint64_t total_;
  const LaunchLimits limits_;
  std::vector<int> physical_;                   // by visible device, from CUDA's first use on
  std::vector<std::array<uint64_t, 4>> pools_;  // from kReservedNow on
  std::optional<std::string> disregarded_;
  std::atomic<int> visible_{-1}, obstacle_{0};
  std::map<uint64_t, Allocation> allocations_;
  std::map<uint64_t, uint64_t> requested_shared_;  // by kernel
};

}  // namespace devmem
