// The ledger's part in opening, pausing and closing windows and recorders.
#include <stdexcept>

#include "ledger/ledger.hpp"

namespace devmem {

void Ledger::after_watchers_change() {
  recording_.store(!recorders_.empty(), std::memory_order_relaxed);
  watched_.store(!recorders_.empty() || !windows_.empty(), std::memory_order_relaxed);
  const auto any = [&](bool Window::* asks) {
    return std::any_of(windows_.begin(), windows_.end(), [&](Window* each) { return each->*asks; });
  };
  wants_stacks_.store(any(&Window::with_stacks), std::memory_order_relaxed);
  wants_costs_.store(any(&Window::with_costs), std::memory_order_relaxed);
}

void Ledger::open(Window& window) {
  const std::lock_guard guard(lock);
  if (windows_.size() >= kMaxWindows)
    throw std::length_error("1,000 windows are open already; close one before opening another");
  before_watchers_change();
  window.first = next_serial_;
  windows_.push_back(&window);
  after_watchers_change();
}

void Ledger::close(Window& window) {
  const std::lock_guard guard(lock);
  before_watchers_change();
  erase(windows_, window);
  after_watchers_change();
  add_survivors(window);
}

Window Ledger::snapshot(const Window& window) {
  const std::lock_guard guard(lock);
  Window copy = window;
  for (const Op* op : ops_)
    if (op->unpublished) copy.add(*op);
  add_survivors(copy);
  return copy;
}

void Ledger::add_survivors(Window& window) const {
  for (Block* block = newest_; block && block->serial >= window.first; block = block->older)
    window.add_survivor(*block);
}

void Ledger::pause(Window& window) {
  const std::lock_guard guard(lock);
  before_watchers_change();
  window.pauses.emplace_back(next_serial_, UINT64_MAX);
  window.paused = true;
}

void Ledger::resume(Window& window) {
  const std::lock_guard guard(lock);
  before_watchers_change();
  if (window.paused) window.pauses.back().second = next_serial_;
  window.paused = false;
}

void Ledger::attach(Recorder& recorder) {
  const std::lock_guard guard(lock);
  before_watchers_change();
  recorder.first_block = next_serial_;
  recorders_.push_back(&recorder);
  after_watchers_change();
}

void Ledger::detach(Recorder& recorder) {
  const std::lock_guard guard(lock);
  before_watchers_change();
  erase(recorders_, recorder);
  after_watchers_change();
}

}  // namespace devmem
