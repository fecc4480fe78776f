// What the emulator needs to give PyTorch's ops their values: which ops launch work, and a way to
// run the CPU's kernels without a trace.
#pragma once

#include "interpose/imports.hpp"

namespace devmem {

// A stand-in calls this where a card would write to device memory. It returns CUDA's success.
int note_launch();

// The function to call in place of one of PyTorch's own, or null.
void* op_replacement(const Import& import);

}  // namespace devmem
