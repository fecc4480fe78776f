// The part of cub::BlockLoad that CuPy's reductions use. CUB's own header is seconds of parsing.
// A source that needs more does not compile with this one, and gets CUB's instead.
#pragma once

namespace cub {

enum BlockLoadAlgorithm { BLOCK_LOAD_DIRECT };

template <class T, int Threads, int Items, BlockLoadAlgorithm = BLOCK_LOAD_DIRECT>
struct BlockLoad {
  struct TempStorage {};

  __device__ explicit BlockLoad(TempStorage&) {}

  // Each thread takes `Items` consecutive items. Those from `valid` on are `fill`.
  template <class Input, class Fill>
  __device__ void Load(const Input* tile, T (&items)[Items], int valid, Fill fill) {
    for (int i = 0; i < Items; i++) {
      const int index = threadIdx.x * Items + i;
      if (index < valid) {
        items[i] = tile[index];
      } else {
        items[i] = fill;
      }
    }
  }
};

}  // namespace cub
