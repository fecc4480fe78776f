#include "attribution/tensors.hpp"

#include <pthread.h>

#include "attribution/modules.hpp"

namespace devmem {
namespace {

bool (*is_grad_enabled)() = nullptr;
std::atomic<uint32_t> stepping_thread{0};

bool in_backward(const Thread& thread) {
  for (const Op* op = thread.call.depth ? &thread.op : thread.op.outer; op; op = op->outer)
    if (op->name == ledger.backward_name()) return true;
  return false;
}

Purpose purpose_now(const Thread& thread, bool helping) {
  if (thread.purpose != Purpose::none) return thread.purpose;
  // A checkpoint's second forward pass and an optimiser's closure turn gradients on again.
  if (is_grad_enabled && is_grad_enabled()) return Purpose::activations;
  if (helping || in_backward(thread)) return Purpose::gradients;
  return stepping_thread == thread.op.thread ? Purpose::optimiser_state : Purpose::activations;
}

// Only this thread changes its own stack, so it can look without the GIL.
bool called_from_python() {
  const PyThreadState* state = Py_IsFinalizing() ? nullptr : PyGILState_GetThisThreadState();
  return state && frame_identity(state);
}

}  // namespace

// Autograd runs the backward pass of each GPU on a thread of its own, and names it.
bool on_autograd_thread() {
  static thread_local const bool is_autograd = [] {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return std::string_view(name).substr(0, 11) == "pt_autograd";
  }();
  return is_autograd;
}

void init_tensors(bool (*grad_enabled)()) {
  is_grad_enabled = grad_enabled;
  ledger.name_backward(intern_name("backward"));
}

void set_stepping(bool stepping) {
  stepping_thread = stepping ? this_thread().op.thread : 0;
  ledger.set_stepping(stepping);
}

void track_tensor(Thread& thread, Request& request, bool may_wait) {
  request.helping = on_autograd_thread();
  if (request.purpose == Purpose::none) request.purpose = purpose_now(thread, request.helping);
  const bool gil = holds_gil(thread);
  if (thread.call.depth) request.requester.module = thread.op.requester.module;
  if (thread.call.depth || !ledger.watched()) return track_keyed(thread, gil, request);
  if (!gil && !(may_wait && called_from_python())) return track_keyed(thread, false, request);
  const PyGILState_STATE state = PyGILState_Ensure();
  if (may_wait && ledger.wants_stacks()) request.requester.module = current_module(thread);
  // PyTorch's own Python code on autograd's thread is just a part of the backward pass.
  track_keyed(thread, !request.helping || find_caller().site, request);
  PyGILState_Release(state);
}

}  // namespace devmem
