#include "attribution/stacks.hpp"

#include <array>

#include "attribution/frames.hpp"
#include "attribution/tensors.hpp"
#include "ledger/call_tree.hpp"

namespace devmem {
namespace {

// A function's callers cannot move until it returns, so they are worked out once for each call.
// A walk then ends at the first frame that an earlier walk has seen, however deep the stack is.
struct Known {
  PyFrameObject* frame;  // only compared, and only if that frame has the mark kCallersKnown
  StackId outside;       // the user's lines that led to this frame
  StackId of_site;       // the same, for the nearest frame that can be a site
};

std::array<Known, 512> known_frames;
CallTree& tree = *new CallTree;
StackId backward_pass = 0;  // the chain that last called `backward`, with that line

Known& slot_of(PyFrameObject* frame) {
  return known_frames[mix(0, reinterpret_cast<uintptr_t>(frame)) % known_frames.size()];
}

const Known* find_known(PyFrameObject* frame) {
  if (!(marks_of(frame) & kCallersKnown)) return nullptr;
  const Known& known = slot_of(frame);
  return known.frame == frame ? &known : nullptr;
}

StackId walk(PyFrameObject* top, const NoCollection& pause) {
  static auto& unknown = *new std::vector<std::pair<PyFrameObject*, FrameFacts>>;
  unknown.clear();
  StackId chain = 0, of_site = 0;
  for (PyFrameObject* frame = top;; frame = back_of(frame, pause)) {
    if (!frame) {
      // Python code on autograd's thread runs on behalf of the line that waits for it.
      chain = on_autograd_thread() ? backward_pass : 0;
      break;
    }
    const FrameFacts facts = facts_of(frame, frame != top);
    if (facts.ends_stacks) break;
    if (const Known* known = find_known(frame)) {
      chain = facts.site ? tree.extend(known->outside, facts.site) : known->outside;
      of_site = known->of_site;
      break;
    }
    unknown.emplace_back(frame, facts);
  }
  for (auto at = unknown.rbegin(); at != unknown.rend(); ++at) {
    const auto& [frame, facts] = *at;
    if (facts.role == Role::user || facts.role == Role::runner) of_site = chain;
    if (!facts.resumable) {
      mark(frame, kCallersKnown);
      slot_of(frame) = {frame, chain, of_site};
    }
    if (facts.site) chain = tree.extend(chain, facts.site);
  }
  return of_site;
}

}  // namespace

[[gnu::noinline]] StackId current_callers() {
  const NoCollection pause;
  PyFrameObject* const top = PyEval_GetFrame();
  if (!top) return 0;
  const Known* known = find_known(top);
  return known ? known->of_site : walk(top, pause);
}

// Only PyTorch gives up the GIL before it allocates. Without it, the many ops that allocate
// nothing need no walk.
[[gnu::noinline]] StackId callers_for(const Op& op) {
  if (!ledger.backward_name()) return 0;
  const StackId callers = current_callers();
  if (op.name == ledger.backward_name() && op.site && !on_autograd_thread())
    backward_pass = tree.extend(callers, op.site);
  return callers;
}

std::vector<SiteId> sites_of(StackId callers) { return tree.sites(callers); }

void forget_callers() { known_frames.fill({}); }

}  // namespace devmem
