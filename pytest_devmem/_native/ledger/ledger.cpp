#include "ledger/ledger.hpp"

#include <pthread.h>

namespace devmem {
namespace {

constexpr size_t kSlab = 1024;

}  // namespace

LedgerHome ledger_home;

LedgerHome::LedgerHome() : value() {
  // A child must not inherit the lock from a thread that it does not have.
  const auto unlock = [] { ledger.lock.unlock(); };
  pthread_atfork([] { ledger.lock.lock(); }, unlock, unlock);
}

[[gnu::noinline]] void Ledger::add_slab() {
  Block* slab = slabs_.emplace_back(new Block[kSlab]).get();
  for (size_t i = 0; i < kSlab; i++) slab[i].older = i + 1 < kSlab ? &slab[i + 1] : nullptr;
  spare_ = slab;
}

inline Block* Ledger::add(const Request& request, Op* op) {
  const Amount size = request.size;
  const Device device = request.device;
  if (!spare_) add_slab();
  Block* block = spare_;
  spare_ = block->older;
  block->older = newest_;
  block->newer = nullptr;
  if (newest_) newest_->newer = block;
  newest_ = block;
  block->serial = next_serial_++;
  block->op_serial = op ? op->serial : 0;
  block->thread = op ? op->thread : 0;
  block->imported = request.imported;
  block->address = request.address;
  block->size = size;
  block->device = device;
  block->charged = request.charged;
  block->debug = request.debug;
  block->origin = request.origin;
  block->requester = request.requester;
  block->purpose = request.purpose;
  block->helped = 0;
  block->source = request.source;
  block->array_bytes = request.source == Source::array ? size.bytes - request.padding : 0;
  block->outer = nullptr;
  block->released = false;
  if (device && request.source >= Source::direct)
    begin_outer(*block);
  else if (device && !outers_.empty())
    block->outer = outer_at(request.address);
  if (size.modelled()) {
    block->model = std::exchange(next_model(), {});
    margins_[device] += size.high - size.bytes;
    latest_guess_ = *block;
  }
  if (request.source == Source::pool) op = nullptr;  // The ops have counted its tensors.
  if (request.helping) op = training_.join_backward(*block, op, in_doubt_);

  DeviceStats& stats = stats_[device];
  if (!block->outer) stats.current += size.bytes;
  stats.peak = std::max(stats.peak, stats.current);
  stats.num_allocs++;
  stats.largest_alloc_size = std::max(stats.largest_alloc_size, size.bytes);
  (request.charged ? touched_ : touched_before_) |= uint64_t{1} << device;

  for (Window* window : windows_)
    window->add(*block, device, size, in_doubt_,
                {stats.current, margins_[device], device ? pooled(device) : 0});
  if (op && request.charged) {
    op->unpublished = true;
    op->allocations++;
    op->device = std::max(op->device, device);
    OpUsage& usage = op->usage_on(device);
    usage.allocated += size.bytes;
    if (usage.level.add(size, in_doubt_)) usage.peak_site = request.origin.site;
    // An op holds what its callbacks allocate, though the bytes are counted for the inner op.
    for (Op* outer = op->outer; outer; outer = outer->outer) {
      outer->unpublished = true;
      OpUsage& theirs = outer->usage_on(device);
      if (theirs.level.add(size, in_doubt_)) theirs.peak_site = outer->site;
    }
  }
  if (!recorders_.empty()) {
    const uint64_t now = tick();
    if (op) op->last_tick = now;
    for (Recorder* recorder : recorders_) recorder->add(*block, now);
  }
  return block;
}

inline void Ledger::remove(Block* block, Op* op) {
  if (block->purpose != Purpose::none) training_.end_tensor(*block, op);
  if (!block->outer) stats_[block->device].current -= block->size.bytes;
  if (block->size.modelled()) margins_[block->device] -= block->size.high - block->size.bytes;
  const bool collected =
      collector_ != std::thread::id() && collector_ == std::this_thread::get_id();
  for (Window* window : windows_) window->remove(*block, collected);
  if (block->source == Source::pool) op = nullptr;
  for (; op && block->charged && block->thread == op->thread; op = op->outer) {
    // A later op of the same thread can only have run inside one of this op's callbacks.
    if (block->op_serial < op->serial || block->serial < op->first_block) continue;
    OpUsage& usage = op->usage_on(block->device);
    if (block->op_serial == op->serial) usage.workspace += block->size.bytes;
    usage.level.remove(block->size);
  }
  if (!recorders_.empty()) {
    const uint64_t now = tick();
    for (Recorder* recorder : recorders_) recorder->remove(*block, now);
  }
  (block->newer ? block->newer->older : newest_) = block->older;
  if (block->older) block->older->newer = block->newer;
  block->serial = 0;  // This tells a remembered search that its block is gone.
  block->older = spare_;
  spare_ = block;
  if (Block* outer = block->outer; outer && outer->released && end_outer(*outer))
    remove_slowly(outer, nullptr);
}

std::optional<Block> Ledger::gpu_block_at(uint64_t address) {
  const std::lock_guard guard(lock);
  Search& last = searches_[address * 0x9e3779b97f4a7c15 >> 56];
  const bool holds = last.block && last.address == address && last.block->serial == last.serial;
  for (Block* block = newest_; block; block = block->older) {
    if (holds && block->serial < last.next_serial) block = last.block;
    if (block->device && address - block->address < block->size.bytes &&
        block->source != Source::pool) {
      last = {address, block, block->serial, next_serial_};
      return *block;
    }
  }
  return std::nullopt;
}

Block* Ledger::allocate(const Request& request, Op* op) {
  const std::lock_guard guard(lock);
  return add(request, op);
}

void Ledger::release(Block* block, Op* op) {
  const std::lock_guard guard(lock);
  if (block->source < Source::direct || end_outer(*block)) remove(block, op);
}

void Ledger::release_direct(uint64_t address, Op* op) {
  const std::lock_guard guard(lock);
  Block* const block = outer_at(address);
  if (!block || block->address != address || block->source != Source::direct) return;
  other_pools_[block->device] -= block->size.bytes;
  if (end_outer(*block)) remove_slowly(block, op);
}

// For the rare cases, so that the common ones stay small.
[[gnu::noinline]] void Ledger::remove_slowly(Block* block, Op* op) { remove(block, op); }

void Ledger::allocate_keyed(const Request& request, Op* op) {
  const std::lock_guard guard(lock);
  // The address is in use again, so its last owner was freed behind our back.
  if (Block* stale = keyed_.insert(add(request, op))) remove_slowly(stale, nullptr);
}

void Ledger::release_keyed(uint64_t address, Op* op) {
  const std::lock_guard guard(lock);
  if (Block* block = keyed_.remove(address)) remove(block, op);
}

std::optional<Block> Ledger::linger(uint64_t address, NameId cause, Op* op) {
  const std::lock_guard guard(lock);
  Block* block = keyed_.remove(address);
  if (!block) return std::nullopt;
  Block ghost = *block;
  remove_slowly(block, op);
  if (ghost.outer) return std::nullopt;  // Its memory is held in any case.
  ghost.model.name = cause;
  for (Window* window : windows_) window->begin_lingering(ghost);
  return ghost;
}

void Ledger::end_lingering(const Block& block) {
  const std::lock_guard guard(lock);
  for (Window* window : windows_) window->end_lingering(block);
}

Block* Ledger::unkey(uint64_t address) {
  const std::lock_guard guard(lock);
  return keyed_.remove(address);
}

void Ledger::rekey(Block* block) {
  const std::lock_guard guard(lock);
  keyed_.insert(block);
}

void Ledger::label(uint64_t address, const Shape& shape) {
  const std::lock_guard guard(lock);
  Block* block = keyed_.find(address);
  if (block && !block->origin.shape.kind) block->origin.shape = shape;
}

void Ledger::set_purpose(uint64_t address, Purpose purpose) {
  const std::lock_guard guard(lock);
  if (Block* block = keyed_.find(address)) Training::set_purpose(*block, purpose);
}

void Ledger::set_module(uint64_t address, ModuleId module) {
  const std::lock_guard guard(lock);
  if (Block* block = keyed_.find(address)) block->requester.module = module;
}

ModuleId Ledger::module_of(uint64_t address) {
  const std::lock_guard guard(lock);
  const Block* block = keyed_.find(address);
  return block ? block->requester.module : 0;
}

void Ledger::set_stepping(bool stepping) {
  const std::lock_guard guard(lock);
  training_.first_of_step = stepping ? next_serial_ : UINT64_MAX;
}

void Ledger::set_collecting(bool collecting) {
  const std::lock_guard guard(lock);
  collector_ = collecting ? std::this_thread::get_id() : std::thread::id();
}

// An op on autograd's thread may have no line of the user's above it.
[[gnu::noinline]] void Ledger::record(Op& op) {
  const SiteId own = std::exchange(op.site, op.site ? op.site : training_.backward_site());
  for (Recorder* recorder : recorders_) recorder->add(op);
  op.site = own;
}

inline void Ledger::publish(Op& op) {
  if (!op.unpublished) return;
  for (Window* window : windows_) window->add(op);
  if (!recorders_.empty()) record(op);
  op.unpublished = false;
  op.calls = 0;
  op.flops = op.read = op.written = 0;
  op.stall = op.in_callbacks = 0;
  op.start = op.end;
  op.first_block = next_serial_;
  op.usage.clear();
}

[[gnu::noinline]] void Ledger::finish(Op& op) {
  const std::lock_guard guard(lock);
  publish(op);
  op.active = false;
}

void Ledger::set_aside(Op& op, Op& aside) {
  const std::lock_guard guard(lock);
  aside = std::exchange(op, {});
  op.thread = aside.thread;
  op.requester.native_id = aside.requester.native_id;
  op.outer = &aside;
  ops_.push_back(&aside);
}

void Ledger::take_back(Op& op, Op& aside) {
  const std::lock_guard guard(lock);
  publish(op);
  op = std::move(aside);
  erase(ops_, aside);
}

void Ledger::enrol(Op& op) {
  const std::lock_guard guard(lock);
  ops_.push_back(&op);
}

// An op's totals are published lazily. They must reach the windows and recorders that were open
// while it ran, and no others, so they are published before one opens or closes.
void Ledger::before_watchers_change() {
  for (Op* op : ops_) publish(*op);
}

void Ledger::withdraw(Op& op) {
  const std::lock_guard guard(lock);
  publish(op);
  erase(ops_, op);
}

bool Ledger::use(uint64_t address, const UseEvent& event) {
  const std::lock_guard guard(lock);
  bool found = false;
  for (Recorder* recorder : recorders_) found |= recorder->use(address, event);
  return found;
}

void Ledger::transfer(Device device, uint64_t bytes, SiteId site) {
  const std::lock_guard guard(lock);
  touched_ |= uint64_t{1} << device;
  for (Window* window : windows_) {
    if (window->paused) continue;
    Usage& usage = window->on(device);
    usage.transferred += bytes;
    if (!in_doubt_) usage.transferred_low += bytes;
    if (!bytes) continue;
    auto& [copied, count] = usage.copies[site];
    copied += bytes;
    count++;
  }
}

void Ledger::set_in_doubt(bool in_doubt) {
  const std::lock_guard guard(lock);
  in_doubt_ = in_doubt;
}

void Ledger::estimate(Device device, std::optional<uint64_t> slack) {
  const std::lock_guard guard(lock);
  for (Window* window : windows_) {
    if (window->paused) continue;
    Usage& usage = window->on(device);
    usage.estimated = true;
    usage.unbounded |= !slack;
    usage.slack = std::max(usage.slack, slack.value_or(0));
  }
}

void Ledger::may_repeat(Device device, NameId name, SiteId site, const Guess& most) {
  estimate(device, most.size.high);
  const std::lock_guard guard(lock);
  for (Window* window : windows_) {
    if (window->paused) continue;
    Guess& guess = window->on(device).guesses[{name, site}];
    guess.size.high = std::max(guess.size.high, most.size.high);
    guess.allocations += most.allocations;
    guess.transferred += most.transferred;
  }
}

std::optional<Block> Ledger::latest_guess() {
  const std::lock_guard guard(lock);
  return latest_guess_;
}

WorkspaceModel& Ledger::next_model() {
  thread_local WorkspaceModel model;
  return model;
}

DeviceStats Ledger::stats(Device device) {
  const std::lock_guard guard(lock);
  return stats_[device];
}

void Ledger::reset_stats(Device device) {
  const std::lock_guard guard(lock);
  stats_[device] = {stats_[device].current, stats_[device].current, 0, 0};
}

uint64_t Ledger::exchange_touched(uint64_t keep, uint64_t add) {
  const std::lock_guard guard(lock);
  touched_before_ |= touched_;
  return std::exchange(touched_, (touched_ & keep) | add);
}

uint64_t Ledger::ever_touched() {
  const std::lock_guard guard(lock);
  return touched_before_ | touched_;
}

}  // namespace devmem
