// A profiler session's records: exact totals, and a timeline of bounded length.
// The ledger's lock guards it.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "ledger/records.hpp"

namespace devmem {

enum UseFlag : uint8_t {
  kRead = 1,
  kWrite = 2,
  kResult = 4,     // the op returned it
  kView = 8,       // the op returned a view of it
  kExported = 16,  // its address left the library
  kTransfer = 32,
  kGraph = 64,
  kPointers = 128,  // it holds addresses of buffers, or one that does points at it
};

// One op at one site with one signature.
struct Variant {
  NameId name;
  SiteId site;
  uint32_t region;
  Device device;
  bool eager, composite;
  Signature signature;
  OpTotals totals;
  int64_t time = 0, min_time = INT64_MAX, stall = 0;
};

struct OpEvent {
  int64_t start, end;
  uint64_t first_tick, last_tick, serial;
  uint32_t variant, thread, stack;
};

struct MemoryEvent {
  int64_t time;
  uint64_t tick, block, op_serial, address, bytes, live;
  Device device;
  bool freed;
  Origin origin;
};

constexpr uint64_t kAnyStream = UINT64_MAX;

struct UseEvent {
  uint64_t block, op_serial, tick, stream;
  uint8_t flags;
};

// Keeps every event up to a cap; from there every second, then every fourth, and so on.
template <typename Event>
struct Thinning {
  std::deque<Event> events;
  uint64_t seen = 0, stride = 1;

  void add(const Event& event, size_t cap) {
    if (seen++ % stride) return;
    events.push_back(event);
    if (events.size() <= cap) return;
    for (size_t i = 0; 2 * i < events.size(); i++) events[i] = events[2 * i];
    events.resize((events.size() + 1) / 2);
    stride *= 2;
  }
};

class Recorder {
 public:
  static constexpr size_t kMaxVariants = 50'000;

  Recorder(uint64_t device_mask, size_t cap, bool device_timing)
      : device_mask_(device_mask), cap_(cap), device_timing_(device_timing) {}

  void add(const Block& block, uint64_t tick);
  void remove(const Block& block, uint64_t tick);
  void add(const Op& op);
  bool use(uint64_t address, UseEvent event);  // false if no block of ours holds the address
  bool thinned() const { return ops.stride > 1 || memory.stride > 1 || uses_dropped_; }

  uint64_t first_block = 0;
  std::deque<Variant> variants;
  Thinning<OpEvent> ops;
  Thinning<MemoryEvent> memory;
  std::deque<UseEvent> uses;
  std::map<Device, MemoryEvent> peaks;               // survive the thinning
  std::vector<std::pair<uint64_t, uint32_t>> timed;  // op serial and variant, for device times

 private:
  struct Extent {
    uint64_t bytes, block;
  };
  bool wants(Device device) const { return device_mask_ >> device & 1; }
  // Ops work on a pool's tensors, and not on its segments.
  bool follows(const Block& block) const {
    return wants(block.device) && block.charged && block.source != Source::pool;
  }
  MemoryEvent event(const Block& block, uint64_t tick, bool freed) const;
  uint32_t variant_of(const Op& op);

  uint64_t device_mask_;
  size_t cap_;
  bool device_timing_, uses_dropped_ = false;
  uint64_t live_[kDevices] = {};
  std::map<uint64_t, Extent> extents_;
  std::unordered_map<uint64_t, uint32_t> variant_index_;
};

}  // namespace devmem
