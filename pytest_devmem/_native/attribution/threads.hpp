// What each thread is doing, and so which site and op an allocation belongs to.
#pragma once

#include "attribution/sites.hpp"
#include "ledger/ledger.hpp"

namespace devmem {

// A dry run's model of a workspace: the next request of `request` bytes stands for it.
struct Estimate {
  uint64_t request;
  Amount size;
};

// The innermost kind of module that a thread is importing. A library outranks the project.
enum class Importing : uint8_t { nothing, project, library };

// The hooked native call that a thread is in, or was in last.
struct Call {
  int depth = 0;  // Hooked functions call each other, and only the outermost call is an op.
  // These two are valid only while `depth` is above 0.
  PyThreadState* state = nullptr;
  const void* frame = nullptr;
  const void* repeatable = nullptr;  // the hook whose next call may join the last one
  uint32_t instruction = 0;
  bool fixed_category = false;
};

// An op that has called back into the user's code, where other ops now run.
struct Interrupted {
  Op op;
  Call call;
  int64_t since = 0;
};

// Where a thread was as it gave up the GIL. Its frames cannot be walked without that.
struct Departure {
  SiteId site = 0;
  NameId op = 0;
  StackId callers = 0;
  bool for_tooling = false;
};

struct Thread {
  Op op;
  Call call;
  std::vector<std::unique_ptr<Interrupted>> interrupted;  // outermost first
  Importing importing = Importing::nothing;
  bool describing = false;  // We are looking at an array ourselves, which is no op.
  bool untracked = false;   // Host arrays that are made now are our own scratch.
  int emulated_ops = 0;     // how many of PyTorch's ops the emulator has entered
  uint32_t region = 0;
  Purpose purpose = Purpose::none;  // of the tensors that it makes now, if a library has told
  bool in_upstream = false;         // An allocator that allocates arrays must not count twice.
  bool in_allocator = false;        // The call of malloc that comes now is booked by its caller.
  std::optional<Departure> departure;
  std::optional<Estimate> estimate;

  // True if the running code may be a callback of an op, or may just have returned from one.
  bool near_callback() const {
    return call.depth ? frame_identity(call.state) != call.frame : !interrupted.empty();
  }
};

// While this is false, an allocation outside a hooked call gets a label, but starts no op.
inline std::atomic<bool> counts_ops{true};

// How many threads are doing our own scratch work. PyTorch's pool of threads may be helping them.
inline std::atomic<int> untracked_threads{0};

Thread& this_thread();
bool holds_gil(const Thread& thread);

// Sets the current op aside if the user's code is now running inside it, as the function given to
// np.vectorize does, and takes it back once that code has returned. Needs the GIL.
void follow_callback(Thread& thread);

// Takes back the ops that were set aside, until only `count` are left.
void leave_callbacks(Thread& thread, size_t count);

// Starts the op that `caller` is in, or goes on with it. `name` is used outside composites.
void enter_op(Thread& thread, const Caller& caller, NameId name);

// Starts another call of the op that has just ended. Their totals are published together.
void repeat_op(Thread& thread, const Caller& caller);

// Fills in the request's site and op, and books it. Works without the GIL.
Block* track(Request& request);
Block* track(Thread& thread, bool gil, Request& request);
void track_keyed(Thread& thread, bool gil, Request& request);

// The op that a free on this thread happens inside, or null. Works without the GIL.
Op* op_at_free();

void track_transfer(Device device, uint64_t bytes, uint64_t from, uint64_t to, int64_t stall);

}  // namespace devmem
