// Every tracked block of the process, and the windows and recorders that watch them.
// Any thread may call in, with or without the GIL. Nothing here calls Python.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "ledger/address_map.hpp"
#include "ledger/recorder.hpp"
#include "ledger/training.hpp"
#include "ledger/window.hpp"

namespace devmem {

// Held for tens of nanoseconds at a time, where a mutex would cost as much again.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

struct Request {
  uint64_t address;
  Amount size;
  Device device = 0;
  bool charged = true;
  uint8_t debug = 0;
  Origin origin;
  bool imported = false;
  Purpose purpose = Purpose::none;
  bool helping = false;  // This thread works for another, which waits in its backward op.
  Requester requester = {};
  Source source = Source::array;
  uint64_t padding = 0;  // the part of an array's size that a setting of its pool has added
};

struct DeviceStats {
  uint64_t current = 0, peak = 0, num_allocs = 0, largest_alloc_size = 0;
};

class Ledger {
 public:
  static constexpr size_t kMaxWindows = 1000;

  // `op` is the calling thread's op, or null.
  Block* allocate(const Request& request, Op* op);
  void release(Block* block, Op* op);

  // The same for blocks that are found again by address.
  void allocate_keyed(const Request& request, Op* op);
  void release_keyed(uint64_t address, Op* op);
  Block* unkey(uint64_t address);  // the block stays live, and the caller now owns it
  void rekey(Block* block);
  void label(uint64_t address, const Shape& shape);  // if it has no shape yet

  // The block of that source at the address. Its memory has gone back to the card.
  void release_direct(uint64_t address, Op* op);

  // As `release_keyed`, but the block's size stays in the high bounds until `end_lingering` is
  // given the result. `cause` names the reason.
  std::optional<Block> linger(uint64_t address, NameId cause, Op* op);
  void end_lingering(const Block& block);

  void set_module(uint64_t address, ModuleId module);
  ModuleId module_of(uint64_t address);

  // These pass on to `Training`.
  void set_purpose(uint64_t address, Purpose purpose);
  void name_backward(NameId name) { training_.backward = name; }
  NameId backward_name() const { return training_.backward; }
  void set_stepping(bool stepping);

  // Says whether Python's cycle collector is running on this thread.
  void set_collecting(bool collecting);

  void open(Window& window);  // throws std::length_error beyond kMaxWindows
  void close(Window& window);
  Window snapshot(const Window& window);  // what closing it now would give; it stays open
  void pause(Window& window);
  void resume(Window& window);
  void attach(Recorder& recorder);
  void detach(Recorder& recorder);
  bool watched() const { return watched_.load(std::memory_order_relaxed); }
  bool recording() const { return recording_.load(std::memory_order_relaxed); }
  bool wants_stacks() const { return wants_stacks_.load(std::memory_order_relaxed); }
  bool wants_costs() const { return wants_costs_.load(std::memory_order_relaxed); }

  void enrol(Op& op);
  void withdraw(Op& op);
  void finish(Op& op);
  void set_aside(Op& op, Op& aside);  // moves `op` to `aside`, and leaves an empty op inside it
  void take_back(Op& op, Op& aside);
  uint64_t tick() { return ticks_.fetch_add(1, std::memory_order_relaxed) + 1; }
  bool use(uint64_t address, const UseEvent& event);
  void transfer(Device device, uint64_t bytes, SiteId site);

  // In a dry run, the test has read a value that we do not know.
  void set_in_doubt(bool in_doubt);
  // In a dry run, a size is a guess: by up to `slack` bytes, or without bound.
  void estimate(Device device, std::optional<uint64_t> slack);
  // In a dry run, a card may repeat some work, which would add at most what `most` holds.
  void may_repeat(Device device, NameId name, SiteId site, const Guess& most);
  // The latest modelled block, if there has been one.
  std::optional<Block> latest_guess();
  // The model of the next modelled block that this thread asks for.
  static WorkspaceModel& next_model();

  // What the allocators have taken from a GPU. PyTorch's tells its total, and the others each
  // change.
  void set_torch_pool(Device device, uint64_t bytes) { torch_pool_[device] = bytes; }
  void add_to_other_pools(Device device, int64_t bytes) { other_pools_[device] += bytes; }
  uint64_t pooled(Device device) const { return torch_pool_[device] + other_pools_[device]; }

  DeviceStats stats(Device device);
  void reset_stats(Device device);
  uint64_t exchange_touched(uint64_t keep, uint64_t add);  // one bit per device allocated on
  uint64_t ever_touched();

  uint64_t next_serial() {
    const std::lock_guard guard(lock);
    return next_serial_;
  }

  // The newest live block on any GPU that holds the address.
  std::optional<Block> gpu_block_at(uint64_t address);

  // Visits live blocks, newest first, while `visit` returns true. It must not allocate arrays.
  template <typename Visit>
  void visit(Visit visit) {
    const std::lock_guard guard(lock);
    for (Block* block = newest_; block && visit(*block);) block = block->older;
  }

  SpinLock lock;

 private:
  // What `gpu_block_at` found. While that block lives, only newer ones need another look.
  struct Search {
    uint64_t address;
    Block* block;
    uint64_t serial, next_serial;
  };

  template <typename T>
  static void erase(std::vector<T*>& items, T& item) {
    items.erase(std::remove(items.begin(), items.end(), &item), items.end());
  }

  Block* add(const Request& request, Op* op);
  void remove(Block* block, Op* op);
  void add_slab();
  // Blocks inside blocks. These are in nesting.cpp.
  Block* outer_at(uint64_t address) const;
  void begin_outer(Block& outer);
  bool end_outer(Block& outer);
  void remove_slowly(Block* block, Op* op);
  void record(Op& op);
  void publish(Op& op);
  void add_survivors(Window& window) const;
  void before_watchers_change();
  void after_watchers_change();

  uint64_t next_serial_ = 1, touched_ = 0, touched_before_ = 0;
  std::thread::id collector_;
  bool in_doubt_ = false;
  std::atomic<bool> watched_{false}, recording_{false}, wants_stacks_{false}, wants_costs_{false};
  std::atomic<uint64_t> ticks_{0};
  Block *newest_ = nullptr, *spare_ = nullptr;
  std::optional<Block> latest_guess_;
  AddressMap keyed_;
  std::map<uint64_t, Block*> outers_;  // the blocks that can hold others, by address
  std::vector<Window*> windows_;
  std::vector<Recorder*> recorders_;
  std::vector<Op*> ops_;
  Training training_{ops_};
  std::vector<std::unique_ptr<Block[]>> slabs_;
  DeviceStats stats_[kDevices];
  uint64_t margins_[kDevices] = {};  // by how much the live blocks' high bounds exceed their sizes
  std::atomic<uint64_t> torch_pool_[kDevices] = {}, other_pools_[kDevices] = {};
  Search searches_[256] = {};  // by a hash of the address
};

// The ledger is never destroyed: arrays are still freed while the process exits. It is not on the
// heap, so that reaching it takes no load.
union LedgerHome {
  LedgerHome();
  ~LedgerHome() {}
  Ledger value;
};
extern LedgerHome ledger_home;
inline constexpr Ledger& ledger = ledger_home.value;

}  // namespace devmem
