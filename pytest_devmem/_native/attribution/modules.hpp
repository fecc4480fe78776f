// Tells which `torch.nn.Module` a thread is in, from its frames. No hook is set on any module, so
// PyTorch's compiler sees the program as it was written. Everything here needs the GIL.
#pragma once

#include "attribution/threads.hpp"

namespace devmem {

// The number of the innermost module whose call is under way, or 0. It may call Python.
ModuleId current_module(Thread& thread);

}  // namespace devmem
