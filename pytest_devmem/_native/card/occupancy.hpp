// What a process and its children hold on each simulated GPU, and whether a request still fits.
//
// A context's size is only known within a range. So a request is refused only if it fails even
// beside the smallest context, and the fullest moment is kept for both ends of the range.
// The processes share one mapping. Any thread may call in, and nothing here calls Python.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

namespace devmem {

using Bounds = std::array<uint64_t, 3>;  // the estimate, the low bound and the high bound

// An allocator frees its cached blocks only once the card refuses it. While one of these lives,
// its thread is therefore also refused what fits only beside a small context. The allocator's
// caller then tries again without it, and so a job enters the range only if it has to.
class Sparing {
 public:
  explicit Sparing(bool on) : outer_(std::exchange(current_, on ? this : nullptr)) {}
  Sparing(const Sparing&) = delete;
  ~Sparing() { current_ = outer_; }

  bool might_fit = false;  // The latest refusal would not have happened without this object.

 private:
  friend class Occupancy;
  static inline thread_local Sparing* current_ = nullptr;
  Sparing* const outer_;
};

class Occupancy {
 public:
  static constexpr int kGpus = 63;

  // The memory of each GPU, of which every process that uses it gives `context` to CUDA.
  struct Room {
    uint64_t bytes;  // 0 if nothing is refused
    Bounds context;
  };
  // The worst that one GPU has seen.
  struct Record {
    Bounds fullest, refused;  // `refused` is what it would have held with a refused request.
    int refused_pid;
  };

  // Joins the processes that share `path`. If there are none, this one begins with `room`.
  Occupancy(const std::string& path, Room room);
  const std::string& path() const { return path_; }
  void after_fork() { slot_ = -1; }

  Room room();
  void set_room(Room room);

  // A GPU's number here is its own, whatever CUDA_VISIBLE_DEVICES calls it.
  bool charge(int gpu, uint64_t bytes);  // false if the bytes do not fit
  void refund(int gpu, uint64_t bytes);
  void set_extra(int gpu, Bounds bytes);  // what this process's libraries hold outside the pools
  Bounds held(int gpu, bool with_own_context);

  void note_refusal(int gpu, uint64_t bytes);
  // Gives the record, and starts a new one from what the GPU holds now.
  Record take_record(int gpu);
  // A process has a context on each GPU where it holds memory, or has taken some since this call.
  void forget_idle_contexts();

 private:
  struct Shared;
  struct Lock;
  bool claim_slot();
  Bounds sum(int gpu, bool with_own_context);

  std::string path_;
  int file_ = -1, slot_ = -1;
  Shared* shared_;
};

}  // namespace devmem
