#include "attribution/threads.hpp"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "attribution/modules.hpp"
#include "attribution/stacks.hpp"

namespace devmem {
namespace {

thread_local Thread* current = nullptr;
// A loaded module reaches a thread-local only through a call into the loader, which costs a tenth
// of what we add to an allocation. So the process's first thread is also known by its identity.
std::atomic<void*> first_identity{nullptr};
Thread* first_thread = nullptr;  // Only that thread uses it.
std::atomic<uint32_t> thread_count{0};
uint64_t op_count = 0;  // under the GIL

inline void* identity() {
#if __GNUC__ >= 11
  return __builtin_thread_pointer();
#else
  return reinterpret_cast<void*>(pthread_self());
#endif
}

// The child of a fork has only the thread that forked, and may give another's identity to a new
// one.
const int forgets_in_child = pthread_atfork(nullptr, nullptr, [] {
  if (first_identity != identity()) first_identity = nullptr;
});

inline Thread* known_thread() {
  return first_identity.load(std::memory_order_relaxed) == identity() ? first_thread : current;
}

struct Reaper {
  ~Reaper() {
    leave_callbacks(*current, 0);
    ledger.withdraw(current->op);
    if (first_identity == identity()) first_identity = nullptr;
    delete std::exchange(current, nullptr);
  }
};

[[gnu::noinline]] Thread& make_thread() {
  current = new Thread;
  current->op.thread = ++thread_count;
  current->op.requester.native_id = static_cast<uint32_t>(syscall(SYS_gettid));
  ledger.enrol(current->op);
  if (current->op.requester.native_id == static_cast<uint32_t>(getpid())) {
    first_thread = current;
    first_identity = identity();
  }
  static thread_local Reaper reaper;
  return *current;
}

bool is_at(const Caller& caller, const Op& op, const Call& call) {
  return caller.site == op.site && caller.instruction == call.instruction;
}

// Fills in where `request` comes from, and gives the op that it belongs to, or null. Outside a
// hooked call, that op is started here.
inline Op* attribute(Thread& thread, bool gil, Request& request) {
  Op& op = thread.op;
  Origin& origin = request.origin;
  if (thread.importing == Importing::library) request.charged = false;
  request.imported = thread.importing == Importing::project;
  if (!ledger.watched()) return nullptr;
  if (gil && thread.near_callback()) follow_callback(thread);
  request.requester.native_id = op.requester.native_id;
  if (ledger.wants_stacks() && gil)
    request.requester.callers = current_callers();
  else if (ledger.wants_stacks() && thread.call.depth && op.requester.callers)
    request.requester.callers = op.requester.callers;
  if (thread.call.depth) {
    origin.op = op.name;
    origin.site = op.site;
    return &op;
  }
  if (!gil) return nullptr;
  const Caller caller = find_caller();
  origin.op = caller.entry ? caller.entry_name : name_for_site(caller.site);
  origin.site = caller.site;
  if (!counts_ops.load(std::memory_order_relaxed)) return nullptr;
  enter_op(thread, caller, origin.op);
  return &op;
}

// Runs `action` with the op that `request` belongs to, and ends that op if it was only for this.
template <typename Action>
inline auto attributed(Thread& thread, bool gil, Request& request, Action action) {
  Op* const op = attribute(thread, gil, request);
  if (request.source == Source::pool) request.origin.op = intern_name("private pool");
  const auto result = action(op);
  if (op && !thread.call.depth) {
    if (ledger.recording()) op->end = now_ns();
    if (!op->composite) ledger.finish(*op);
  }
  return result;
}

}  // namespace

Thread& this_thread() {
  Thread* thread = known_thread();
  return thread ? *thread : make_thread();
}

bool holds_gil(const Thread& thread) {
  // PyTorch runs its kernels without it, and the emulator's taking it must change no label.
  if (thread.emulated_ops) return false;
  PyThreadState* state = PyThreadState_GetUnchecked();
  return state && ((thread.call.depth && state == thread.call.state) ||
                   state == PyGILState_GetThisThreadState());
}

[[gnu::noinline]] void follow_callback(Thread& thread) {
  const Caller caller = find_caller();
  if (!thread.call.depth) {
    const Interrupted& outer = *thread.interrupted.back();
    if (is_at(caller, outer.op, outer.call)) leave_callbacks(thread, thread.interrupted.size() - 1);
  } else if (thread.op.eager && !is_at(caller, thread.op, thread.call)) {
    // A fused kernel is not eager. It calls the user's function only to trace it.
    Interrupted& outer = *thread.interrupted.emplace_back(new Interrupted);
    ledger.set_aside(thread.op, outer.op);
    outer.call = std::exchange(thread.call, {});
    if (ledger.recording()) outer.since = now_ns();
  }
}

[[gnu::noinline]] void leave_callbacks(Thread& thread, size_t count) {
  for (; thread.interrupted.size() > count; thread.interrupted.pop_back()) {
    Interrupted& outer = *thread.interrupted.back();
    ledger.take_back(thread.op, outer.op);
    thread.call = outer.call;
    if (outer.since) thread.op.in_callbacks += now_ns() - outer.since;
  }
}

[[gnu::noinline]] static void find_requester(Thread& thread) {
  Requester& requester = thread.op.requester;
  const bool is_wanted = ledger.wants_stacks();
  requester.callers = is_wanted ? callers_for(thread.op) : 0;
  requester.module = is_wanted ? current_module(thread) : 0;
}

void enter_op(Thread& thread, const Caller& caller, NameId name) {
  Op& op = thread.op;
  const bool resumed = caller.entry && !first_visit(caller.entry);
  if (resumed && op.active && op.site == caller.site && op.name == caller.entry_name &&
      op.unpublished)
    return;
  if (op.unpublished) ledger.finish(op);
  thread.call.repeatable = nullptr;
  op.active = true;
  op.unpublished = thread.importing != Importing::library;
  op.calls = !resumed;
  op.composite = caller.entry;
  op.eager = true;
  op.category = caller.entry_category;
  thread.call.fixed_category = op.category != Category::none;
  op.device = 0;
  op.name = caller.entry ? caller.entry_name : name;
  op.site = caller.site;
  thread.call.instruction = caller.instruction;
  find_requester(thread);
  op.region = thread.region;
  op.serial = ++op_count;
  op.flops = op.read = op.written = 0;
  op.start = op.end = 0;
  if (ledger.recording()) {
    op.signature.count = 0;
    op.signature.output = {};
    op.stack = current_stack();
    op.first_tick = op.last_tick = ledger.tick();
    op.start = op.end = now_ns();
  }
}

void repeat_op(Thread& thread, const Caller& caller) {
  Op& op = thread.op;
  op.active = true;
  op.calls++;
  op.site = caller.site;
  thread.call.instruction = caller.instruction;
  find_requester(thread);
  op.serial = ++op_count;
  for (OpUsage& usage : op.usage) usage.level.forget_live();
}

Block* track(Request& request) {
  Thread& thread = this_thread();
  return track(thread, holds_gil(thread), request);
}

Block* track(Thread& thread, bool gil, Request& request) {
  return attributed(thread, gil, request, [&](Op* op) { return ledger.allocate(request, op); });
}

void track_keyed(Thread& thread, bool gil, Request& request) {
  attributed(thread, gil, request, [&](Op* op) {
    ledger.allocate_keyed(request, op);
    return true;
  });
}

Op* op_at_free() {
  Thread* thread = known_thread();
  if (!thread) return nullptr;
  Op& op = thread->op;
  if (thread->call.depth) return &op;
  if (!op.active || !holds_gil(*thread)) return op.outer;
  // Nothing tells us when a composite returns, except that the user's frame moves on.
  if (is_at(find_caller(), op, thread->call)) return &op;
  ledger.finish(op);
  return op.outer;
}

void track_transfer(Device device, uint64_t bytes, uint64_t from, uint64_t to, int64_t stall) {
  Request request{};
  Thread& thread = this_thread();
  attributed(thread, holds_gil(thread), request, [&](Op* op) {
    ledger.transfer(device, bytes, request.origin.site);
    if (!op) return false;
    op->device = std::max(op->device, device);
    op->stall += stall;
    // These are transfers only if their input lies on the other side.
    static const NameId converters[] = {
        intern_name("array"),  intern_name("asarray"),   intern_name("asanyarray"),
        intern_name("tensor"), intern_name("as_tensor"), intern_name("to"),
        intern_name("cuda"),   intern_name("cpu"),       intern_name("copy"),
        intern_name("item"),   intern_name("tolist")};
    if (op->category == Category::none ||
        std::count(std::begin(converters), std::end(converters), op->name))
      op->category = Category::transfer;
    if (!ledger.recording()) return true;
    op->last_tick = ledger.tick();
    ledger.use(from, {0, op->serial, op->last_tick, kAnyStream, kTransfer | kRead});
    return ledger.use(to, {0, op->serial, op->last_tick, kAnyStream, kTransfer | kWrite});
  });
}

}  // namespace devmem
