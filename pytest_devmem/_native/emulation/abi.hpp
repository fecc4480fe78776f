// The contract with generated code. `compute/ptx/abi.py` has the same offsets and numbers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace devmem::emulation {

constexpr uint32_t kWarpSize = 32, kMostWarps = 32;

struct Dim3 {
  uint32_t x, y, z;
  uint32_t count() const { return x * y * z; }  // only a block's is sure to fit
};

// What all the threads of the running block see.
struct Launch {
  Dim3 grid, block, block_index;
  uint32_t dynamic_shared_size;
  uint32_t dynamic_shared_start;  // as an offset into `shared`
  uint32_t fuel;                  // the loop turns that device functions have until a check-in
  std::byte* parameters;
  std::byte* data;    // the module's global and constant variables
  std::byte* shared;  // followed by 4 GiB of address space, so any 32-bit offset is safe to try
  std::byte* locals;  // the local variables of each thread, or of the one that runs
  std::byte* stack;   // the frames of device functions. None pauses, so all threads share it.
  std::byte* stack_end;
};
static_assert(offsetof(Launch, parameters) == 48 && sizeof(Launch) == 96);

// Why a thread has stopped.
enum class Wait : uint8_t {
  kTurn = 1,  // so that the rest of its warp can catch up
  kPoll,      // the same, in a loop that may be waiting for another thread's store
  kExit,
  kBarrier,
  kBarrierCount,   // a barrier that adds up the threads' values
  kBarrierArrive,  // a barrier that the thread does not wait at
  kWarpSync,
  kShuffle,
  kBallot,
  kMatch,
  kReduceAdd,
  kReduceMin,
  kReduceMax,
  kReduceAnd,
  kReduceOr,
  kReduceXor,
};

// A position in the kernel, above a flag and 7 bits that hold a Wait. Positions grow in program
// order. The flag says that each thread's `members` is known to name every lane.
using Stop = uint32_t;
inline Wait wait_of(Stop stop) { return static_cast<Wait>(stop & 0x7F); }
inline bool names_whole_warp(Stop stop) { return stop & 0x80; }
inline uint32_t position_of(Stop stop) { return stop >> 8; }

// The start of a thread's memory. The registers that it keeps across a pause come after it.
struct Thread {
  Dim3 id;
  uint32_t index;  // in its block
  Stop stop;
  uint32_t members;       // the lanes that it waits for, or the number of threads at a barrier
  uint32_t argument;      // the lane that a shuffle reads, or the number of a barrier
  uint32_t participants;  // the members that had not exited when the operation was done
  int64_t value;          // what it gives to the operation
  int64_t result;
};
static_assert(offsetof(Thread, value) == 32 && sizeof(Thread) == 48);

// What a kernel needs, in bytes. In memory, a Parameter for each of its parameters follows it.
struct KernelShape {
  struct Parameter {
    uint32_t offset, size;
  };
  uint32_t thread_size;  // 0 for a plain kernel
  uint32_t local_size;
  uint32_t static_shared_size;
  uint32_t cpu_flushes;  // 1 if the CPU must take subnormal numbers for zeros
  uint32_t parameter_count;

  const Parameter* parameters() const { return reinterpret_cast<const Parameter*>(this + 1); }
};

// Runs a whole block.
using PlainKernel = void (*)(Launch*);
// Runs some lanes of a warp from one position to their next stops. Returns the stop if they all
// reached the same one, and otherwise 0.
using Step = Stop (*)(Launch*, std::byte* warp, uint32_t position, uint32_t lanes);
// The Step for each position.
using SteppedKernel = const Step*;

// The errors that generated code reports by itself.
enum class Fault : uint32_t { kTrap, kStackOverflow, kBadJump, kMisaligned };

enum class Rounding : uint32_t { kNearest, kToZero, kDown, kUp, kToOdd };

}  // namespace devmem::emulation
