// Which work on the simulated streams the host has not yet waited for.
//
// Simulated work ends at once, but on a card the host runs ahead of it. A tensor that was given to
// `record_stream` is then not reused as it is freed, but only once that stream has caught up.
// Any thread may call in, and nothing here calls Python.
#pragma once

#include <map>
#include <mutex>

#include "ledger/records.hpp"

namespace devmem {

class Backlog {
 public:
  void queue(uint64_t stream);
  void stall(uint64_t stream);  // for work that is meant to outlast the host's next steps
  void record(uint64_t event, uint64_t stream);
  void wait(uint64_t stream, uint64_t event);
  void forget(uint64_t stream_or_event);

  // The host has waited for all that came before.
  void reach(uint64_t stream_or_event);
  void reach_device();

  bool is_stalled(uint64_t event);
  // Frees the ledger's block, which lingers until the events are reached. False, and nothing is
  // done, if they have been.
  bool linger(uint64_t address, Op* op, const std::vector<uint64_t>& events);

 private:
  using Queue = std::pair<int, uint64_t>;      // a device and a stream
  using Progress = std::map<Queue, uint64_t>;  // the number of the latest work on each

  Progress& progress_of(uint64_t handle);
  bool is_reached(const Progress& progress);
  void end_lingering();

  std::mutex mutex_;
  uint64_t works_ = 0;
  std::map<Queue, Progress> follows_;  // for each stream and event
  Progress reached_;
  std::vector<std::pair<Progress, Block>> lingering_;
};

// PyTorch's allocator records an event on each other stream that uses a block, just before it
// reports the block as free. On a real card these functions see none.
void note_allocator_event(Backlog& backlog, uint64_t event);
bool linger_while_streams_use(uint64_t address, Op* op);
void forget_allocator_events();
inline NameId lingering_cause = 0;

}  // namespace devmem
