#include "card/backlog.hpp"

#include "card/streams.hpp"
#include "ledger/ledger.hpp"

namespace devmem {
namespace {

constexpr uint64_t kLastDefaultStream = 2, kStalls = UINT64_MAX;

thread_local std::vector<uint64_t> allocator_events;
thread_local Backlog* of_allocator_events = nullptr;

template <typename Progress>
void advance(Progress& progress, const Progress& by) {
  for (const auto& [queue, work] : by) progress[queue] = std::max(progress[queue], work);
}

}  // namespace

// Each device has default streams of its own. Any other handle is unique.
Backlog::Progress& Backlog::progress_of(uint64_t handle) {
  return follows_[handle <= kLastDefaultStream ? Queue(simulated_device, 0) : Queue(0, handle)];
}

void Backlog::queue(uint64_t stream) {
  const std::lock_guard guard(mutex_);
  progress_of(stream)[{simulated_device, stream}] = ++works_;
}

void Backlog::stall(uint64_t stream) {
  const std::lock_guard guard(mutex_);
  progress_of(stream)[{simulated_device, kStalls}] = ++works_;
}

void Backlog::record(uint64_t event, uint64_t stream) {
  const std::lock_guard guard(mutex_);
  progress_of(event) = progress_of(stream);
}

void Backlog::wait(uint64_t stream, uint64_t event) {
  const std::lock_guard guard(mutex_);
  advance(progress_of(stream), progress_of(event));
}

void Backlog::forget(uint64_t stream_or_event) {
  const std::lock_guard guard(mutex_);
  follows_.erase({0, stream_or_event});
}

void Backlog::reach(uint64_t stream_or_event) {
  const std::lock_guard guard(mutex_);
  Progress& progress = progress_of(stream_or_event);
  advance(reached_, progress);
  progress.clear();
  end_lingering();
}

void Backlog::reach_device() {
  const std::lock_guard guard(mutex_);
  for (const auto& [handle, progress] : follows_)
    for (const auto& [queue, work] : progress)
      if (queue.first == simulated_device) reached_[queue] = works_;
  end_lingering();
}

bool Backlog::is_reached(const Progress& progress) {
  return std::all_of(progress.begin(), progress.end(),
                     [&](const auto& each) { return each.second <= reached_[each.first]; });
}

bool Backlog::is_stalled(uint64_t event) {
  const std::lock_guard guard(mutex_);
  for (const auto& [queue, work] : progress_of(event))
    if (queue.second == kStalls && work > reached_[queue]) return true;
  return false;
}

bool Backlog::linger(uint64_t address, Op* op, const std::vector<uint64_t>& events) {
  const std::lock_guard guard(mutex_);
  Progress until;
  for (const uint64_t event : events) advance(until, progress_of(event));
  if (is_reached(until)) return false;
  if (const auto block = ledger.linger(address, lingering_cause, op))
    lingering_.emplace_back(std::move(until), *block);
  return true;
}

void Backlog::end_lingering() {
  const auto ends = [&](const auto& each) {
    if (!is_reached(each.first)) return false;
    ledger.end_lingering(each.second);
    return true;
  };
  lingering_.erase(std::remove_if(lingering_.begin(), lingering_.end(), ends), lingering_.end());
}

void note_allocator_event(Backlog& backlog, uint64_t event) {
  of_allocator_events = &backlog;
  allocator_events.push_back(event);
}

bool linger_while_streams_use(uint64_t address, Op* op) {
  return of_allocator_events && of_allocator_events->linger(address, op, allocator_events);
}

void forget_allocator_events() {
  if (std::exchange(of_allocator_events, nullptr)) allocator_events.clear();
}

}  // namespace devmem
