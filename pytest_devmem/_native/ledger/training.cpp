#include "ledger/training.hpp"

namespace devmem {

template <typename Matches>
Op* Training::running_pass(Matches matches) const {
  for (Op* op : ops_)
    if (op->active && op->name == backward && op->site && matches(*op)) return op;
  return nullptr;
}

// Python code on autograd's thread, such as a checkpoint's second forward pass, has ops of its
// own, which count as the pass's callbacks.
[[gnu::noinline]] Op* Training::join_backward(Block& block, Op* op, bool in_doubt) const {
  const uint32_t thread = op ? op->thread : 0;
  Op* pass = running_pass([&](const Op& each) { return each.thread != thread; });
  if (!pass) return op;
  block.requester.native_id = pass->requester.native_id;
  if (!block.origin.site) {
    block.origin = {pass->site, backward};
    block.requester.callers = pass->requester.callers;
  }
  if (!block.charged) return op;
  block.helped = static_cast<uint32_t>(pass->serial);
  if (!op) {
    block.op_serial = pass->serial;
    return pass;
  }
  pass->unpublished = true;
  pass->usage_on(block.device).level.add(block.size, in_doubt);
  return op;
}

[[gnu::noinline]] void Training::end_tensor(Block& block, const Op* op) const {
  if (block.helped || block.purpose == Purpose::gradients) {
    Op* pass = running_pass([&](const Op& each) {
      const bool its_own = block.helped ? static_cast<uint32_t>(each.serial) == block.helped
                                        : each.thread == block.thread;
      return its_own && block.serial >= each.first_block;
    });
    if (pass && block.helped) {
      OpUsage& usage = pass->usage_on(block.device);
      if (block.op_serial == pass->serial) usage.workspace += block.size.bytes;
      usage.level.remove(block.size);
    }
    if (pass && block.purpose == Purpose::gradients) block.purpose = Purpose::backward_temporaries;
  }
  if (block.purpose == Purpose::optimiser_state && block.serial >= first_of_step)
    block.purpose = Purpose::optimiser_temporaries;
  if (block.purpose == Purpose::activations && op && op->serial == block.op_serial &&
      op->name != backward && !op->composite)
    block.purpose = Purpose::workspace;
}

void Training::set_purpose(Block& block, Purpose purpose) {
  if (purpose == Purpose::in_graph && block.purpose != Purpose::activations) return;
  if (block.purpose != Purpose::none) block.purpose = purpose;
}

SiteId Training::backward_site() const {
  const Op* pass = running_pass([](const Op&) { return true; });
  return pass ? pass->site : 0;
}

}  // namespace devmem
