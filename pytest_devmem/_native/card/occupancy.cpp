#include "card/occupancy.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace devmem {
namespace {

constexpr int kSlots = 1024, kLow = 1, kHigh = 2;
constexpr uint64_t kMostBytes = uint64_t{1} << 60;

struct Share {
  uint64_t pools;
  Bounds extra;
  bool has_context;
};
using Slot = std::array<Share, Occupancy::kGpus>;

// A process locks its slot's byte of the file. Linux lifts that lock however the process ends.
flock lock_on(int slot) { return {F_WRLCK, SEEK_SET, slot, 1, 0}; }

bool is_taken_by_another(int file, int slot) {
  flock query = lock_on(slot);
  return !fcntl(file, F_GETLK, &query) && query.l_type != F_UNLCK;
}

void raise_to(Bounds& most, const Bounds& now) {
  for (size_t i = 0; i < most.size(); i++) most[i] = std::max(most[i], now[i]);
}

}  // namespace

struct Occupancy::Shared {
  pthread_mutex_t mutex;
  Room room;
  int slots_used;
  Record records[kGpus];
  Slot slots[kSlots];
};

struct Occupancy::Lock {
  pthread_mutex_t& mutex;
  explicit Lock(Shared* shared) : mutex(shared->mutex) {
    if (pthread_mutex_lock(&mutex) == EOWNERDEAD) pthread_mutex_consistent(&mutex);
  }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

Occupancy::Occupancy(const std::string& path, Room room)
    : path_(path), file_(open(path.c_str(), O_RDWR | O_CLOEXEC)) {
  const bool is_first = file_ < 0;
  if (is_first) {
    file_ = memfd_create("pytest-devmem-card", MFD_CLOEXEC);
    if (ftruncate(file_, sizeof(Shared))) throw std::system_error(errno, std::generic_category());
    path_ = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_);
  }
  void* const pages = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (pages == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  shared_ = static_cast<Shared*>(pages);
  if (!is_first) return;
  pthread_mutexattr_t settings;
  pthread_mutexattr_init(&settings);
  pthread_mutexattr_setpshared(&settings, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&settings, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&shared_->mutex, &settings);
  shared_->room = room;
}

bool Occupancy::claim_slot() {
  for (int slot = 0; slot_ < 0 && slot < kSlots; slot++) {
    if (flock claim = lock_on(slot); fcntl(file_, F_SETLK, &claim)) continue;
    shared_->slots[slot_ = slot] = {};
    shared_->slots_used = std::max(shared_->slots_used, slot + 1);
  }
  return slot_ >= 0;
}

Bounds Occupancy::sum(int gpu, bool with_own_context) {
  Bounds total{};
  uint64_t contexts = with_own_context;
  for (int slot = 0; slot < shared_->slots_used; slot++) {
    const Share& share = shared_->slots[slot].at(gpu);
    if (!share.has_context || (slot != slot_ && !is_taken_by_another(file_, slot))) continue;
    contexts += slot != slot_ || !with_own_context;
    for (size_t i = 0; i < total.size(); i++) total[i] += share.pools + share.extra[i];
  }
  for (size_t i = 0; i < total.size(); i++) total[i] += contexts * shared_->room.context[i];
  return total;
}

Occupancy::Room Occupancy::room() {
  const Lock lock(shared_);
  return shared_->room;
}

void Occupancy::set_room(Room room) {
  const Lock lock(shared_);
  shared_->room = room;
}

bool Occupancy::charge(int gpu, uint64_t bytes) {
  const Lock lock(shared_);
  if (!claim_slot()) return false;
  Bounds after = sum(gpu, true);
  for (uint64_t& bound : after) bound += bytes;
  const uint64_t room = shared_->room.bytes ? shared_->room.bytes : kMostBytes;
  Sparing* const sparing = Sparing::current_;
  if (sparing) sparing->might_fit = after[kLow] <= room && room < after[kHigh];
  if (bytes > room || after[sparing ? kHigh : kLow] > room) return false;
  Share& own = shared_->slots[slot_][gpu];
  own.pools += bytes;
  own.has_context = true;
  raise_to(shared_->records[gpu].fullest, after);
  return true;
}

void Occupancy::refund(int gpu, uint64_t bytes) {
  const Lock lock(shared_);
  if (slot_ < 0) return;  // A forked child frees what its parent still holds.
  uint64_t& pools = shared_->slots[slot_].at(gpu).pools;
  pools -= std::min(pools, bytes);
}

void Occupancy::set_extra(int gpu, Bounds bytes) {
  const Lock lock(shared_);
  if (!claim_slot()) return;
  Share& own = shared_->slots[slot_].at(gpu);
  own.extra = bytes;
  own.has_context = true;
  raise_to(shared_->records[gpu].fullest, sum(gpu, true));
}

Bounds Occupancy::held(int gpu, bool with_own_context) {
  const Lock lock(shared_);
  return sum(gpu, with_own_context);
}

void Occupancy::note_refusal(int gpu, uint64_t bytes) {
  const Lock lock(shared_);
  Bounds wanted = sum(gpu, true);
  for (uint64_t& bound : wanted) bound += bytes;
  shared_->records[gpu].refused = wanted;
  shared_->records[gpu].refused_pid = getpid();
}

Occupancy::Record Occupancy::take_record(int gpu) {
  const Lock lock(shared_);
  const Record fresh{sum(gpu, false), {}, 0};
  return std::exchange(shared_->records[gpu], fresh);
}

void Occupancy::forget_idle_contexts() {
  const Lock lock(shared_);
  if (slot_ < 0) return;
  for (Share& own : shared_->slots[slot_]) own.has_context = own.pools || own.extra[kHigh];
}

}  // namespace devmem
