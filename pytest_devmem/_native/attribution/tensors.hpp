// Books the memory of PyTorch's tensors, with its purpose.
#pragma once

#include "attribution/threads.hpp"

namespace devmem {

// `grad_enabled` is c10::GradMode::is_enabled, or null if it was not found. Needs the GIL.
void init_tensors(bool (*grad_enabled)());

bool on_autograd_thread();

// Says whether this thread is in an optimiser's step.
void set_stepping(bool stepping);

// Books a keyed block, and works out its purpose unless the request has one. PyTorch gives up the
// GIL in its ops. With `may_wait`, it is taken back if only the Python stack can give the site.
void track_tensor(Thread& thread, Request& request, bool may_wait);

}  // namespace devmem
