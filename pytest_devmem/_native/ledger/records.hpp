// The plain records that the ledger, its windows and its recorders share.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

namespace devmem {

using Device = uint8_t;  // 0 is the host, n + 1 is GPU n
using SiteId = uint32_t;
using NameId = uint32_t;
using ModuleId = uint32_t;  // a torch.nn.Module; 0 is none
using StackId = uint32_t;   // a chain of callers; 0 is the empty one
constexpr int kDevices = 64;
constexpr uint64_t kGpuUnit = 512;
constexpr uint64_t in_gpu_units(uint64_t bytes) { return (bytes + kGpuUnit - 1) & -kGpuUnit; }

inline int64_t now_ns() {
  using namespace std::chrono;
  return duration_cast<nanoseconds>(steady_clock::now().time_since_epoch()).count();
}

inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

struct Shape {
  static constexpr int kMaxDims = 6;
  char kind = 0;  // NumPy's dtype kind; 0 when the memory is no array
  uint8_t ndim = 0;
  uint32_t itemsize = 0;
  int64_t dims[kMaxDims];

  // Leading dimensions that do not fit are multiplied into the first.
  template <typename Dim>
  void set_dims(int count, Dim dim) {
    const int folded = std::max(0, count - kMaxDims);
    ndim = static_cast<uint8_t>(count - folded);
    // With a fixed bound the loop is unrolled. Otherwise it becomes a slow string instruction.
    for (int i = 0; i < kMaxDims; i++)
      if (i < count) dims[i] = dim(i + folded);
    for (int i = 0; i < folded; i++) dims[0] = static_cast<uint64_t>(dims[0]) * dim(i);
  }
  uint64_t items() const {
    uint64_t product = 1;
    for (int i = 0; i < ndim; i++) product *= dims[i];
    return product;
  }
  uint64_t bytes() const { return items() * itemsize; }
  bool operator==(const Shape& other) const {
    return kind == other.kind && itemsize == other.itemsize &&
           std::equal(dims, dims + ndim, other.dims, other.dims + other.ndim);
  }
  uint64_t hash() const {
    uint64_t hash = mix(mix(kind, ndim), itemsize);
    for (int i = 0; i < ndim; i++) hash = mix(hash, dims[i]);
    return hash;
  }
};

// Bytes, with the bounds that a dry run knows them within.
struct Amount {
  uint64_t bytes = 0, low = 0, high = 0;
  uint64_t unmodelled = 0;  // the part of `bytes` that no workspace model decided
  static Amount exactly(uint64_t n) { return {n, n, n, n}; }
  bool modelled() const { return unmodelled != bytes; }
  bool exact() const { return low == bytes && high == bytes && !modelled(); }
};

// The model that sized a workspace in a dry run.
struct WorkspaceModel {
  NameId name = 0;
  bool unbounded = false;  // The block's high bound then only repeats its size.
};

// The live bytes of some blocks, and their peak. Outside a dry run every bound equals the bytes,
// so the bounds are only kept from the first allocation at which they may differ.
class Level {
 public:
  uint64_t live() const { return live_.bytes; }
  Amount peak() const { return exact_ ? Amount::exactly(peak_.bytes) : peak_; }
  bool raises_high_bound(const Amount& amount) const {
    return exact_ ? live_.bytes + amount.high > peak_.bytes : live_.high + amount.high > peak_.high;
  }

  // Returns true at a new peak. A run that is `in_doubt` may have left the path that a real one
  // takes, so its allocations no longer raise the low bound.
  bool add(const Amount& amount, bool in_doubt) {
    if (!exact_ || in_doubt || !amount.exact()) add_bounds(amount, in_doubt);
    live_.bytes += amount.bytes;
    if (live_.bytes <= peak_.bytes) return false;
    peak_.bytes = live_.bytes;
    return true;
  }
  void remove(const Amount& amount) {
    live_.bytes -= amount.bytes;
    if (exact_) return;
    live_.low -= amount.low;
    live_.high -= amount.high;
    live_.unmodelled -= amount.unmodelled;
  }
  void forget_live() {
    live_.bytes = 0;
    if (!exact_) live_ = {};
  }

 private:
  void add_bounds(const Amount& amount, bool in_doubt) {
    if (std::exchange(exact_, false)) {
      live_ = Amount::exactly(live_.bytes);
      peak_ = Amount::exactly(peak_.bytes);
    }
    live_.low += amount.low;
    live_.high += amount.high;
    live_.unmodelled += amount.unmodelled;
    peak_.unmodelled = std::max(peak_.unmodelled, live_.unmodelled);
    if (!in_doubt) peak_.low = std::max(peak_.low, live_.low);
    peak_.high = std::max(peak_.high, live_.high);
  }

  bool exact_ = true;
  Amount live_, peak_;
};

// Where a block came from.
struct Origin {
  SiteId site = 0;
  NameId op = 0;
  Shape shape;
  bool operator==(const Origin& other) const {
    return site == other.site && op == other.op && shape == other.shape;
  }
  uint64_t hash() const { return mix(shape.hash(), uint64_t{site} << 32 | op); }
};

// Who reached a block's site.
struct Requester {
  StackId callers = 0;     // recorded only while a window asks for stacks
  uint32_t native_id = 0;  // the system's number for the thread
  ModuleId module = 0;     // as `callers`, and only for tensors
};

// What a block is for. Only tensors have a purpose other than `none`.
enum class Purpose : uint8_t {
  none,
  parameters,
  buffers,
  gradients,
  optimiser_state,
  activations,
  in_graph,  // an activation that autograd has recorded
  backward_temporaries,
  optimiser_temporaries,
  workspace,
  convolution_workspace,  // PyTorch takes a smaller one when memory is short.
  cache,                  // a workspace that the library keeps between calls
};
constexpr size_t kPurposes = static_cast<size_t>(Purpose::cache) + 1;

// Where a block's memory comes from. The last two kinds can have other blocks inside them.
enum class Source : uint8_t {
  array,   // an array library's allocator
  native,  // malloc and its kin, or pinned memory
  direct,  // a call of cudaMalloc, or of a pool, that made no array
  pool,    // a segment that only one graph, or the like, can use
};

struct Block {
  Block *older, *newer;
  uint64_t serial, op_serial, address;
  Amount size;
  uint64_t array_bytes;  // what a baseline that counts only arrays would charge for it
  Block* outer;          // the block that it lies inside, which outlives it
  Source source;
  bool released;    // It lives on only for the blocks inside it.
  uint32_t thread;  // of its op
  Device device;
  bool charged;   // false for what an installed library allocates while it is imported
  bool imported;  // allocated while one of the project's own modules was imported
  uint8_t debug;  // the debug adaptors it was allocated under
  Purpose purpose;
  // If autograd's thread allocated it: the low half of the serial of the op that waits for it.
  uint32_t helped;
  Origin origin;
  Requester requester;
  WorkspaceModel model;  // set only if the size is modelled
};

// In rising order of rank: a call made of several takes the highest.
enum class Category : uint8_t {
  none,
  creation,
  copy,
  transfer,
  elementwise,
  reduction,
  sort,
  fft,
  linalg,
  kernel,
};

struct Signature {
  static constexpr int kMaxInputs = 4;
  uint8_t count = 0;
  Shape inputs[kMaxInputs], output;
};

struct OpUsage {
  Device device;
  uint64_t allocated = 0, workspace = 0;
  Level level;
  SiteId peak_site = 0;  // One op can stand for repeated calls at several sites.
};

// The library call that a thread is in.
struct Op {
  bool active = false;
  bool unpublished = false;
  bool composite = false;  // a Python function of the library, made of native calls
  bool eager = true;
  Category category = Category::none;
  Device device = 0;
  NameId name = 0;
  SiteId site = 0;
  uint32_t region = 0, thread = 0, stack = 0;
  Requester requester;  // for the blocks that it allocates without the GIL
  uint64_t serial = 0, first_block = 0;
  uint64_t calls = 0;  // that have started since it was last published
  uint64_t allocations = 0;
  uint64_t flops = 0, read = 0, written = 0;
  int64_t start = 0, end = 0, stall = 0;
  int64_t in_callbacks = 0;  // the time that ops inside its callbacks took
  Op* outer = nullptr;       // the op whose callback this one runs in
  uint64_t first_tick = 0, last_tick = 0;
  Signature signature;
  std::vector<OpUsage> usage;

  OpUsage& usage_on(Device on) {
    for (OpUsage& entry : usage)
      if (entry.device == on) return entry;
    return usage.emplace_back(OpUsage{on, 0, 0, {}});
  }
};

struct OpTotals {
  Category category = Category::none;
  uint64_t occurrences = 0, flops = 0, read = 0, written = 0, allocated = 0, workspace = 0;
  Amount peak;
  SiteId peak_site = 0;  // of the first call that held the most

  void add_call(const Op& op) {
    category = std::max(category, op.category);
    occurrences += op.calls;
    flops += op.flops;
    read += op.read;
    written += op.written;
  }
  void add_usage(const OpUsage& usage) {
    add_usage(usage.allocated, usage.workspace, usage.level.peak());
  }
  void add_usage(uint64_t more_allocated, uint64_t more_workspace, const Amount& most) {
    allocated += more_allocated;
    workspace += more_workspace;
    peak.bytes = std::max(peak.bytes, most.bytes);
    peak.low = std::max(peak.low, most.low);
    peak.high = std::max(peak.high, most.high);
  }
};

}  // namespace devmem
