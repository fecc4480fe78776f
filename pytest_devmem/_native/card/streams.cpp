#include "card/streams.hpp"

#include <algorithm>
#include <thread>

namespace devmem {
namespace {

// The runtime and the driver number these alike.
enum Status : int {
  kInvalidValue = 1,
  kIllegalState = 401,
  kUnsupported = 900,
  kInvalidated = 901,
  kMerge = 902,
  kUnmatched = 903,
  kUnjoined = 904,
  kIsolation = 905,
  kImplicit = 906,
  kCapturedEvent = 907,
  kWrongThread = 908,
};
constexpr int kNonBlocking = 1, kExternal = 1;

bool is_legacy(uint64_t stream) { return stream <= 1; }

}  // namespace

thread_local int simulated_device = 0;
thread_local int thread_capture_mode = kEveryThread;

uint64_t new_handle() {
  static std::atomic<uint64_t> next{uint64_t{1} << 40};
  return next += 16;
}

struct Streams::Capture {
  uint64_t origin;
  int mode;
  // For each stream in the capture: how much of each stream's work it comes after.
  std::map<uint64_t, Progress> follows{{origin, {}}};
  uint64_t graph = new_handle();
  int device = simulated_device;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;

  int invalidate(Status status) {
    invalidated = true;
    return status;
  }
  bool is_strict_here() const { return mode != kRelaxed && thread == std::this_thread::get_id(); }
  bool is_joined() {
    for (auto& [member, progress] : follows)
      if (progress[member] > follows[origin][member]) return false;
    return true;
  }
};

uint64_t Streams::create(int flags, int priority) {
  const std::lock_guard guard(mutex_);
  return settings_.try_emplace(new_handle(), flags, priority).first->first;
}

void Streams::destroy(uint64_t stream) {
  const std::lock_guard guard(mutex_);
  if (const Shared own = capture_of(stream); own && own->origin == stream) release(own);
  settings_.erase(stream);
  backlog.forget(stream);
}

std::pair<int, int> Streams::settings(uint64_t stream) {
  const std::lock_guard guard(mutex_);
  const auto at = settings_.find(stream);
  return at == settings_.end() ? std::pair(0, 0) : at->second;
}

Streams::Shared Streams::capture_of(uint64_t stream) const {
  const auto at = captured_.find(stream);
  return at == captured_.end() ? nullptr : at->second;
}

int Streams::begin_capture(uint64_t stream, int mode) {
  const std::lock_guard guard(mutex_);
  if (mode < kEveryThread || mode > kRelaxed) return kInvalidValue;
  if (is_legacy(stream)) return kUnsupported;
  if (capture_of(stream)) return kIllegalState;
  captured_[stream] = std::make_shared<Capture>(Capture{stream, mode});
  capturing_ = true;
  return 0;
}

std::pair<int, uint64_t> Streams::end_capture(uint64_t stream) {
  const std::lock_guard guard(mutex_);
  const Shared own = capture_of(stream);
  if (!own) return {kIllegalState, 0};
  if (stream != own->origin) return {own->invalidate(kUnmatched), 0};
  if (own->mode != kRelaxed && !own->is_strict_here()) return {own->invalidate(kWrongThread), 0};
  release(own);
  if (own->invalidated) return {kInvalidated, own->graph};
  return {own->is_joined() ? 0 : kUnjoined, own->graph};
}

void Streams::release(const Shared& capture) {
  for (const auto& [member, progress] : capture->follows) captured_.erase(member);
  for (auto at = captured_events_.begin(); at != captured_events_.end();)
    at = at->second.first == capture ? captured_events_.erase(at) : std::next(at);
  capturing_ = !captured_.empty();
}

uint64_t Streams::graph_of(uint64_t stream) {
  if (!capturing_) return 0;
  const std::lock_guard guard(mutex_);
  const Shared own = capture_of(stream);
  return own ? own->graph : 0;
}

// The legacy stream waits for each blocking stream of its device, even a captured one.
bool Streams::blocks_legacy_stream(uint64_t member, const Capture& capture) {
  return capture.device == simulated_device && !(settings(member).first & kNonBlocking);
}

std::pair<int, int> Streams::capture_status(uint64_t stream) {
  constexpr int kNone = 0, kActive = 1, kBroken = 2;
  if (!capturing_) return {0, kNone};
  const std::lock_guard guard(mutex_);
  if (const Shared own = capture_of(stream)) return {0, own->invalidated ? kBroken : kActive};
  for (const auto& [member, capture] : captured_)
    if (is_legacy(stream) && blocks_legacy_stream(member, *capture)) return {kImplicit, kNone};
  return {0, kNone};
}

// For any call that takes a place in the stream's order.
int Streams::check_use(uint64_t stream) {
  if (const Shared own = capture_of(stream)) return own->invalidated ? kInvalidated : 0;
  int status = 0;
  for (const auto& [member, capture] : captured_)
    if (is_legacy(stream) && blocks_legacy_stream(member, *capture))
      status = capture->invalidate(kImplicit);
  return status;
}

int Streams::record(uint64_t event, uint64_t stream, unsigned flags) {
  const std::lock_guard guard(mutex_);
  if (const int status = check_use(stream)) return status;
  forget_event(event);
  backlog.record(event, stream);
  if (const Shared own = capture_of(stream); own && !(flags & kExternal))
    captured_events_[event] = {own, own->follows[stream]};
  else
    plain_events_.insert(event);
  return 0;
}

int Streams::wait(uint64_t stream, uint64_t event, unsigned flags) {
  const std::lock_guard guard(mutex_);
  backlog.wait(stream, event);
  const Shared own = capture_of(stream);
  const auto found = captured_events_.find(event);
  if (found == captured_events_.end()) {
    const bool leaves_the_graph = own && plain_events_.count(event) && !(flags & kExternal);
    return leaves_the_graph ? own->invalidate(kIsolation) : check_use(stream);
  }
  const auto& [other, progress] = found->second;
  if (is_legacy(stream)) return other->invalidate(kImplicit);
  if (own && own != other) {
    other->invalidate(kMerge);
    return own->invalidate(kMerge);
  }
  if (const int status = check_use(stream)) return status;
  captured_[stream] = other;
  Progress& follows = other->follows[stream];
  for (const auto& [member, count] : progress) follows[member] = std::max(follows[member], count);
  return 0;
}

void Streams::forget_event(uint64_t event) {
  const std::lock_guard guard(mutex_);
  captured_events_.erase(event);
  plain_events_.erase(event);
  backlog.forget(event);
}

int Streams::admit(uint64_t stream) {
  backlog.queue(stream);
  if (!capturing_) return 0;
  const std::lock_guard guard(mutex_);
  // A stream that takes work has to rejoin its capture's origin.
  if (const Shared own = capture_of(stream)) own->follows[stream][stream]++;
  return check_use(stream);
}

int Streams::check_unsafe_call() {
  if (!capturing_ || thread_capture_mode == kRelaxed) return 0;
  const std::lock_guard guard(mutex_);
  int status = 0;
  for (const auto& [member, capture] : captured_) {
    const bool both_global = capture->mode == kEveryThread && thread_capture_mode == kEveryThread;
    if (both_global || capture->is_strict_here()) status = capture->invalidate(kUnsupported);
  }
  return status;
}

int Streams::check_not_captured(uint64_t stream) {
  const std::lock_guard guard(mutex_);
  const Shared own = capture_of(stream);
  return own ? own->invalidate(kUnsupported) : check_use(stream);
}

int Streams::check_event_read(uint64_t event) {
  const std::lock_guard guard(mutex_);
  const auto found = captured_events_.find(event);
  return found == captured_events_.end() ? 0 : found->second.first->invalidate(kCapturedEvent);
}

int Streams::query_stream(uint64_t stream) {
  const int status = check_not_captured(stream);
  return status ? status : check_unsafe_call();
}

int Streams::query_event(uint64_t event) {
  const int status = check_event_read(event);
  return status ? status : check_unsafe_call();
}

int Streams::synchronize_stream(uint64_t stream) {
  const int status = query_stream(stream);
  if (!status) backlog.reach(stream);
  return status;
}

int Streams::synchronize_event(uint64_t event) {
  const int status = query_event(event);
  if (!status) backlog.reach(event);
  return status;
}

int Streams::synchronize_device() {
  const std::lock_guard guard(mutex_);
  int status = 0;
  for (const auto& [member, capture] : captured_)
    if (capture->device == simulated_device) status = capture->invalidate(kUnsupported);
  if (!status) backlog.reach_device();
  return status;
}

}  // namespace devmem
