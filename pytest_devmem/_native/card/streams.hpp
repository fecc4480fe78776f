// Streams, events and CUDA's rules on capturing a stream's work into a graph.
//
// CUDA forbids some calls during a capture. Such a call fails and invalidates the capture, which
// then takes no more work and ends with no graph. A method that returns an int gives CUDA's status,
// which is 0 if the call may go ahead. Any thread may call in, and nothing here calls Python.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "card/backlog.hpp"

namespace devmem {

extern thread_local int simulated_device;

// Which threads a capture bars from unsafe calls. CUDA calls the first mode global.
enum CaptureMode : int { kEveryThread = 0, kOwnThread = 1, kRelaxed = 2 };
// A thread can exempt itself from captures, as PyTorch's allocator does around cudaMalloc.
extern thread_local int thread_capture_mode;

// A handle for a stream, an event or a library's object. PyTorch expects an aligned pointer.
uint64_t new_handle();

class Streams {
 public:
  uint64_t create(int flags, int priority);
  void destroy(uint64_t stream);                  // A capture that it began ends with it.
  std::pair<int, int> settings(uint64_t stream);  // its flags and its priority

  int begin_capture(uint64_t stream, int mode);
  // The status, and the graph's handle if the capture has ended, whether well or not.
  std::pair<int, uint64_t> end_capture(uint64_t stream);
  bool any_capture() const { return capturing_; }
  uint64_t graph_of(uint64_t stream);  // 0 unless the stream is being captured
  // The status of asking, which invalidates nothing, and the stream's cudaStreamCaptureStatus.
  std::pair<int, int> capture_status(uint64_t stream);

  // An event that is recorded in a capture belongs to it, and a stream that waits for it joins in.
  // The flag 1 marks the event as external to the graph.
  int record(uint64_t event, uint64_t stream, unsigned flags);
  int wait(uint64_t stream, uint64_t event, unsigned flags);
  void forget_event(uint64_t event);

  int admit(uint64_t stream);               // for work, such as a launch or a copy
  int check_unsafe_call();                  // for a call that no graph replays, such as cudaMalloc
  int check_not_captured(uint64_t stream);  // for a call that no captured stream takes
  int check_event_read(uint64_t event);     // A captured event has no state for the host to read.
  // Captured work is not running, so the host can neither wait for it nor ask if it is done.
  int query_stream(uint64_t stream);
  int query_event(uint64_t event);
  int synchronize_stream(uint64_t stream);
  int synchronize_event(uint64_t event);
  int synchronize_device();

  Backlog backlog;

 private:
  struct Capture;
  using Shared = std::shared_ptr<Capture>;
  using Progress = std::map<uint64_t, uint64_t>;  // a count of work for each stream

  Shared capture_of(uint64_t stream) const;
  bool blocks_legacy_stream(uint64_t member, const Capture& capture);
  int check_use(uint64_t stream);
  void release(const Shared& capture);

  std::recursive_mutex mutex_;
  std::atomic<bool> capturing_{false};  // spares the common calls the lock
  std::map<uint64_t, std::pair<int, int>> settings_;
  std::map<uint64_t, Shared> captured_;  // Joined streams share one capture.
  std::map<uint64_t, std::pair<Shared, Progress>> captured_events_;
  std::set<uint64_t> plain_events_;  // last recorded outside any capture
};

}  // namespace devmem
