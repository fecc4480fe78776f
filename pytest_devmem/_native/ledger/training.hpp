// What PyTorch's backward passes and optimiser steps mean for blocks. The ledger's lock guards it.
#pragma once

#include "ledger/records.hpp"

namespace devmem {

// A tensor that is made in a backward pass is booked as a gradient, and one that is made in an
// optimiser's step as its state. If it is freed before they end, it was a temporary.
class Training {
 public:
  explicit Training(const std::vector<Op*>& ops) : ops_(ops) {}

  // For a block that autograd's thread allocates while another waits in its backward op. Returns
  // the op that the block belongs to.
  Op* join_backward(Block& block, Op* op, bool in_doubt) const;
  // Settles the purpose of a tensor that is being freed inside `op`, which may be null.
  void end_tensor(Block& block, const Op* op) const;
  // Ignores a block that is no tensor.
  static void set_purpose(Block& block, Purpose purpose);
  SiteId backward_site() const;  // 0 if no pass is running

  NameId backward = 0;                  // the name of the backward op; 0 until PyTorch is loaded
  uint64_t first_of_step = UINT64_MAX;  // a block's serial, while an optimiser's step runs

 private:
  template <typename Matches>
  Op* running_pass(Matches matches) const;

  const std::vector<Op*>& ops_;  // of every thread
};

}  // namespace devmem
