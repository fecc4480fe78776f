// A span of time, and the figures of the blocks allocated in it. The ledger's lock guards it.
#pragma once

#include <map>
#include <unordered_map>
#include <utility>

#include "ledger/timeline.hpp"

namespace devmem {

struct Held {
  uint64_t bytes;
  Origin origin;
  Requester requester;
  Purpose purpose;
  bool collected;  // The cycle collector freed it.

  explicit Held(const Block& block, bool collected = false)
      : bytes(block.size.bytes),
        origin(block.origin),
        requester(block.requester),
        purpose(block.purpose),
        collected(collected) {}
};

// What one model guessed at one site: a workspace, or work that a card may repeat.
struct Guess {
  NameId op = 0;
  Amount size;  // of the largest
  bool unbounded = false;
  uint64_t allocations = 0, transferred = 0;  // what all the repeats may add
  uint64_t high_serial = 0;  // the latest `Usage::high_serial` at which its block was live
};

struct Usage {
  Level level;
  uint64_t total = 0, allocations = 0, allocations_low = 0, transferred = 0, transferred_low = 0;
  uint64_t arrays_live = 0, arrays_peak = 0;  // by each block's `array_bytes`
  bool estimated = false, unbounded = false;
  uint64_t slack = 0;  // added to the high bound
  std::map<std::pair<NameId, SiteId>, Guess> guesses;
  uint64_t high_serial = 0;  // the block that last raised the peak's high bound
  // The most that a whole GPU held, older blocks included, and its high bound.
  uint64_t fullest = 0, fullest_high = 0;
  uint64_t pooled = 0;  // the most that its pools had taken from it
  // What was live at the peak is what has been freed since, plus the survivors up to
  // `peak_serial`. A new peak only has to empty the list.
  uint64_t peak_serial = 0;
  std::vector<Held> at_peak, retained;
  // A large suite has thousands of names, and a window sees a few, so only an index is by name.
  std::vector<std::pair<NameId, OpTotals>> ops;
  std::vector<uint32_t> op_numbers;  // 1 for the first of `ops`, and 0 for none
  Timeline timeline;
  std::map<SiteId, std::pair<uint64_t, uint64_t>> copies;  // the bytes and number of transfers
  // The first allocations and frees on a GPU as (serial, bytes), to explain running out.
  static constexpr size_t kHistory = 20'000;
  std::vector<std::pair<uint64_t, uint64_t>> history;

  // The blocks of each thread on their own. It is empty until a thread but the opener allocates.
  std::unordered_map<uint32_t, Level> by_thread;

  // Call it before `level` has the block.
  [[gnu::noinline]] void add_to_thread(const Block& block, uint32_t opener) {
    if (by_thread.empty()) by_thread[opener] = level;
    by_thread[block.requester.native_id].add(block.size, false);
  }

  void note(const Block& block, bool freed, bool with_curve) {
    if (with_curve) timeline.add(block, freed, level.live());
    if (block.device && history.size() < kHistory) add_to_history(block);
  }
  [[gnu::noinline]] void add_to_history(const Block& block) {
    history.emplace_back(block.serial, block.size.bytes);
  }

  // Call it as a modelled block is freed, or outlives the window.
  [[gnu::noinline]] void note_guess(const Block& block) {
    Guess& guess = guesses[{block.model.name, block.origin.site}];
    if (block.size.high >= guess.size.high) guess.size = block.size;
    guess.op = block.origin.op;
    guess.unbounded |= block.model.unbounded;
    if (block.serial <= high_serial) guess.high_serial = high_serial;
  }

  OpTotals& op(NameId name) {
    if (name >= op_numbers.size()) op_numbers.resize(name + 1);
    uint32_t& number = op_numbers[name];
    if (!number) {
      ops.emplace_back(name, OpTotals{});
      number = static_cast<uint32_t>(ops.size());
    }
    return ops[number - 1].second;
  }
};

struct Window {
  uint64_t first = 0;  // blocks with a lower serial are older
  std::vector<std::pair<uint64_t, uint64_t>> pauses;
  bool paused = false, with_curve = false, with_stacks = false;
  bool with_costs = true;  // of ops: their flops, and the bytes that they read and write
  std::vector<Usage> devices;
  uint32_t opener = 0;  // the system's number for the thread that opened it
  // `on_alarm` is called once when a device's live bytes pass `alarm`, under the ledger's lock.
  uint64_t alarm = UINT64_MAX;
  void (*on_alarm)() = nullptr;

  Usage& on(Device device) { return device < devices.size() ? devices[device] : first_on(device); }
  [[gnu::noinline]] Usage& first_on(Device device) {
    devices.resize(device + 1);
    return devices[device];
  }

  bool owns(const Block& block) const {
    for (const auto& [from, to] : pauses)
      if (from <= block.serial && block.serial < to) return false;
    return block.serial >= first && block.charged;
  }
  // A block inside another takes no more memory, so it counts only where that one does not.
  bool covers(const Block& block) const { return block.outer && owns(*block.outer); }
  bool counts(const Block& block) const { return owns(block) && !covers(block); }

  // What a whole device holds now.
  struct Whole {
    uint64_t live;
    uint64_t margin;  // how far the models' bounds lie above that
    uint64_t pooled;  // with the pools' free blocks
  };

  // The block's device and size come by value, so that the host's allocator compiles to less.
  void add(const Block& block, Device device, Amount size, bool in_doubt, Whole whole) {
    if (!owns(block)) return;
    Usage& usage = on(device);
    usage.arrays_peak = std::max(usage.arrays_peak, usage.arrays_live += block.array_bytes);
    if (block.source != Source::pool) {
      usage.allocations++;
      usage.allocations_low += !in_doubt && size.low;
    }
    if (covers(block)) return;
    usage.total += size.bytes;
    if (device) {
      usage.fullest = std::max(usage.fullest, whole.live);
      usage.fullest_high = std::max(usage.fullest_high, whole.live + whole.margin);
      usage.pooled = std::max(usage.pooled, whole.pooled);
    }
    if (block.requester.native_id != opener || !usage.by_thread.empty())
      usage.add_to_thread(block, opener);
    if (usage.level.raises_high_bound(size)) usage.high_serial = block.serial;
    if (usage.level.add(size, in_doubt)) {
      usage.peak_serial = block.serial;
      usage.at_peak.clear();
    }
    usage.note(block, false, with_curve);
    if (usage.level.live() > alarm) {
      alarm = UINT64_MAX;
      on_alarm();
    }
  }

  void remove(const Block& block, bool collected) {
    if (!owns(block)) return;
    devices[block.device].arrays_live -= block.array_bytes;
    if (!covers(block)) stop_counting(block, collected);
  }

  void stop_counting(const Block& block, bool collected) {
    Usage& usage = devices[block.device];
    usage.level.remove(block.size);
    if (!usage.by_thread.empty()) usage.by_thread[block.requester.native_id].remove(block.size);
    if (block.size.modelled()) usage.note_guess(block);
    if (block.serial <= usage.peak_serial) usage.at_peak.emplace_back(block, collected);
    usage.note(block, true, with_curve);
  }

  // On a card, a block that was just freed may stay in use for a while, or may not.
  void begin_lingering(const Block& block) {
    if (!counts(block)) return;
    Usage& usage = devices[block.device];
    usage.level.add({0, 0, block.size.high, 0}, false);
    Guess& guess = usage.guesses[{block.model.name, block.origin.site}];
    guess.op = block.origin.op;
    guess.size.high = std::max(guess.size.high, block.size.high);
  }
  void end_lingering(const Block& block) {
    if (counts(block)) devices[block.device].level.remove({0, 0, block.size.high, 0});
  }

  void add(const Op& op) {
    if (paused) return;
    on(op.device).op(op.name).add_call(op);
    for (const OpUsage& usage : op.usage) {
      OpTotals& totals = on(usage.device).op(op.name);
      totals.category = std::max(totals.category, op.category);
      if (usage.level.peak().bytes > totals.peak.bytes) totals.peak_site = usage.peak_site;
      totals.add_usage(usage);
    }
  }

  void add_survivor(const Block& block) {
    if (!counts(block)) return;
    Usage& usage = devices[block.device];
    if (block.size.modelled()) usage.note_guess(block);
    usage.retained.emplace_back(block);
    if (block.serial <= usage.peak_serial) usage.at_peak.push_back(usage.retained.back());
  }
};

}  // namespace devmem
