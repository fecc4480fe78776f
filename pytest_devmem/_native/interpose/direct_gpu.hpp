// Books the memory that an extension takes from the CUDA runtime by itself.
#pragma once

#include "interpose/imports.hpp"

namespace devmem {

// Wraps the slot, if it leads to one of the runtime's functions that allocate or free. With
// `stand_in`, the wrappers call the simulated card's function from now on.
void count_direct_gpu_calls(const Library& library, const Import& import, void* stand_in = nullptr);

}  // namespace devmem
