// The part of cub::BlockReduce that CuPy's reductions use. CUB's own header is seconds of parsing.
// A source that needs more does not compile with this one, and gets CUB's instead.
#pragma once

namespace cub {

template <class T, int Threads>
struct BlockReduce {
  static_assert(Threads % 32 == 0, "only whole warps are served");

  struct TempStorage {
    alignas(T) char bytes[Threads * sizeof(T)];
  };

  __device__ explicit BlockReduce(TempStorage& storage)
      : partial_(reinterpret_cast<T*>(storage.bytes)) {}

  // Only thread 0 gets the result. Floats round as they do in CUB, since the order is the same:
  // a thread's items in turn, a tree within each warp, and then the warps in turn.
  template <int Items, class Operator>
  __device__ T Reduce(T (&items)[Items], Operator op) {
    T result = items[0];
    for (int i = 1; i < Items; i++) result = op(result, items[i]);
    partial_[threadIdx.x] = result;
    __syncthreads();
    if (threadIdx.x != 0) return result;
#pragma unroll 1
    for (int step = 1; step < 32; step *= 2) {
#pragma unroll 1
      for (int i = 0; i < Threads; i += 2 * step) partial_[i] = op(partial_[i], partial_[i + step]);
    }
    result = partial_[0];
#pragma unroll 1
    for (int i = 32; i < Threads; i += 32) result = op(result, partial_[i]);
    return result;
  }

 private:
  T* partial_;
};

}  // namespace cub
