// From the Python stack to the chain of the user's lines that led to a site. It needs the GIL.
#pragma once

#include "ledger/records.hpp"

namespace devmem {

// The callers of the site that find_caller() would give.
StackId current_callers();

// Call it as an op starts. It gives the callers for the blocks that the op allocates without the
// GIL, or 0 if it cannot be such an op.
StackId callers_for(const Op& op);

std::vector<SiteId> sites_of(StackId callers);  // innermost first

// Call it when the role of some code has changed.
void forget_callers();

}  // namespace devmem
