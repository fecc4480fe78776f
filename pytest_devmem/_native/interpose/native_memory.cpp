// Books the large blocks that native code takes from malloc and its kin, through the linker's
// slots.
//
// These functions run on any thread, under any lock, with or without the GIL. So they never wait
// for the GIL, and a free takes no lock unless its block is booked.
#include "interpose/native_memory.hpp"

#include <dlfcn.h>
#include <fnmatch.h>
#include <sys/mman.h>

#include <map>

#include "attribution/stacks.hpp"
#include "bind/bindings.hpp"
#include "interpose/direct_gpu.hpp"
#include "interpose/imports.hpp"

namespace devmem {
namespace {

uint64_t address_of(const void* data) { return reinterpret_cast<uint64_t>(data); }

// No two booked blocks start in the same 64 KiB, so the address picks an entry with no search.
// An entry holds the block's pointer, and above it the low 16 bits of the block's address.
class BlockTable {
 public:
  // Gives the block whose entry this was. It must have been freed behind our back.
  Block* insert(Block* block) {
    std::atomic<Entry*>& leaf = leaf_of(block->address);
    if (!leaf) {
      constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      void* pages = mmap(nullptr, kSize * sizeof(Entry), PROT_READ | PROT_WRITE, kFlags, -1, 0);
      if (pages == MAP_FAILED) return block;
      if (Entry* none = nullptr; !leaf.compare_exchange_strong(none, static_cast<Entry*>(pages)))
        munmap(pages, kSize * sizeof(Entry));
    }
    Entry& entry = leaf.load()[block->address >> 16 & (kSize - 1)];
    return block_in(entry.exchange(block->address << 48 | address_of(block)));
  }

  Block* take(uint64_t address) {
    Entry* const leaf = leaf_of(address).load(std::memory_order_acquire);
    if (!leaf) return nullptr;
    Entry& entry = leaf[address >> 16 & (kSize - 1)];
    uint64_t value = entry.load(std::memory_order_relaxed);
    if (!value || value >> 48 != (address & 0xffff)) return nullptr;
    return entry.compare_exchange_strong(value, 0) ? block_in(value) : nullptr;
  }

 private:
  using Entry = std::atomic<uint64_t>;
  static constexpr size_t kSize = 1 << 16;
  static Block* block_in(uint64_t entry) { return reinterpret_cast<Block*>(entry << 16 >> 16); }
  std::atomic<Entry*>& leaf_of(uint64_t address) { return leaves_[address >> 32 & (kSize - 1)]; }

  std::atomic<Entry*> leaves_[kSize];
};

BlockTable table;

// A library's own threads run no Python. They most likely work for the last thread to depart.
std::atomic<uint64_t> latest_departure{0};

[[gnu::noinline]] void book(void* data, size_t size, bool may_walk_frames) noexcept {
  if (!data || !ledger.watched()) return;
  Thread& thread = this_thread();
  const bool is_helper = !PyGILState_GetThisThreadState();
  if (thread.in_allocator || thread.untracked || thread.importing != Importing::nothing ||
      (is_helper && untracked_threads))
    return;
  // An op on a GPU uses the host only to build its kernel, which happens once.
  if (thread.call.depth && thread.op.device && thread.op.category != Category::transfer) return;
  const int error = errno;
  thread.in_allocator = true;  // Making a frame's object allocates too.
  const bool gil = may_walk_frames && holds_gil(thread);
  Departure from = thread.departure.value_or(Departure{});
  if (is_helper) from = {SiteId(latest_departure >> 32), NameId(latest_departure)};
  if (!(gil ? is_tooling_at_work() : from.for_tooling)) {
    Request request{address_of(data), Amount::exactly(size)};
    request.source = Source::native;
    request.origin = {from.site, from.op, {}};
    request.requester.callers = from.callers;
    if (Block* stale = table.insert(track(thread, gil, request))) ledger.release(stale, nullptr);
  }
  thread.in_allocator = false;
  errno = error;
}

[[gnu::noinline]] void release(Block* block, bool may_walk_frames) {
  const int error = errno;
  const bool in_call = this_thread().call.depth;
  ledger.release(block, may_walk_frames || in_call ? op_at_free() : nullptr);
  errno = error;
}

// The hash table of a dict. Those of the interpreter, such as its interned strings, grow in
// whichever test happens to fill them.
bool is_dict_table(size_t size) {
  constexpr size_t kHeader = PY_VERSION_HEX < 0x030B0000 ? 40 : 32;
  for (size_t slots = 1 << 11; slots < size; slots *= 2) {
    const size_t index = slots * (slots <= 1 << 15 ? 2 : 4), entries = slots * 2 / 3;
    if (size == kHeader + index + 16 * entries || size == kHeader + index + 24 * entries)
      return true;
  }
  return false;
}

// Python's allocator asks for its own tables while it is half-way through a change, when making a
// frame's object would corrupt it. One is its map of arenas, and the other its list of them.
bool is_arena_map(size_t count, size_t each) {
  return count == 1 && (each == 128 << 10 || each == 256 << 10);
}
bool may_be_arena_list(size_t size) { return size % 48 == 0 && !(size / 48 & (size / 48 - 1)); }

struct Real {
  void* (*malloc)(size_t);
  void* (*calloc)(size_t, size_t);
  void* (*realloc)(void*, size_t);
  void (*free)(void*);
  int (*posix_memalign)(void**, size_t, size_t);
  void* (*aligned_alloc)(size_t, size_t);
  void* (*memalign)(size_t, size_t);
} real;

void* noted(void* data, size_t size) {
  if (size >= kLeastNativeBytes) book(data, size, true);
  return data;
}

template <bool kOfPython>
void* counted_malloc(size_t size) {
  if (size < kLeastNativeBytes || (kOfPython && is_dict_table(size))) return real.malloc(size);
  return noted(real.malloc(size), size);
}

template <bool kOfPython>
void* counted_calloc(size_t count, size_t each) {
  if (kOfPython && is_arena_map(count, each)) return real.calloc(count, each);
  return noted(real.calloc(count, each), count * each);
}

// With `kCounts` false, it only ends the old block.
template <bool kOfPython, bool kCounts = true>
void* counted_realloc(void* old, size_t size) {
  // Out of the table first: another thread may get this address as soon as it is free.
  Block* const block = table.take(address_of(old));
  if (!block && size < kLeastNativeBytes) return real.realloc(old, size);
  const bool may_walk_frames = !(kOfPython && may_be_arena_list(size));
  void* const data = real.realloc(old, size);
  if (block && !data && size)
    table.insert(block);
  else if (block)
    release(block, may_walk_frames);
  if (kCounts && size >= kLeastNativeBytes) book(data, size, may_walk_frames);
  return data;
}

void counted_free(void* data) {
  forget_native_block(address_of(data));
  real.free(data);
}

int counted_posix_memalign(void** data, size_t alignment, size_t size) {
  const int error = real.posix_memalign(data, alignment, size);
  if (!error) noted(*data, size);
  return error;
}

void* counted_aligned_alloc(size_t alignment, size_t size) {
  return noted(real.aligned_alloc(alignment, size), size);
}
void* counted_memalign(size_t alignment, size_t size) {
  return noted(real.memalign(alignment, size), size);
}

// For each form of C++'s `new` and `delete`. Arguments that a form lacks go unused.
template <int>
struct Operator {
  static inline void* (*real)(uintptr_t, uintptr_t, uintptr_t);
  static void* make(size_t size, uintptr_t a, uintptr_t b) { return noted(real(size, a, b), size); }
  static void* unmake(uintptr_t data, uintptr_t a, uintptr_t b) {
    forget_native_block(data);
    return real(data, a, b);
  }
};

PyThreadState* save_thread() {
  if (ledger.watched() && !Py_IsFinalizing()) {
    Thread& thread = this_thread();
    Departure& from = thread.departure.emplace();
    if (ledger.wants_stacks()) from.callers = current_callers();
    if (thread.call.depth) {
      from = {thread.op.site, thread.op.name, from.callers};
    } else {
      const Caller caller = find_caller();
      const NameId op = caller.entry ? caller.entry_name : name_for_site(caller.site);
      from = {caller.site, op, from.callers, is_tooling_at_work()};
    }
    latest_departure.store(uint64_t{from.site} << 32 | from.op, std::memory_order_relaxed);
  }
  return PyEval_SaveThread();
}

// A later allocation without the GIL may follow a departure that we did not see.
void restore_thread(PyThreadState* state) {
  PyEval_RestoreThread(state);
  this_thread().departure.reset();
}

std::atomic<bool> may_have_planned{false};

PyThreadState* save_thread_to_plan() {
  may_have_planned = true;
  return save_thread();
}

// How much of a library's memory counts. Its frees are always watched.
// One that `kPlans` keeps a cache of plans, and gives up the GIL before it makes one.
enum Share { kNothing, kOperators, kEverything, kPlans };

struct Hook {
  void** real;
  void *counted, *for_python;
  Share needs;
  void* otherwise = nullptr;  // for a library with a lesser share
  void* bound = nullptr;      // what the loader may have put in a slot, besides `real`
};

template <typename Function>
Hook hook(Function*& real, Function* counted, Share needs, Function* for_python = nullptr,
          Function* otherwise = nullptr) {
  return {reinterpret_cast<void**>(&real), reinterpret_cast<void*>(counted),
          reinterpret_cast<void*>(for_python ? for_python : counted), needs,
          reinterpret_cast<void*>(otherwise)};
}
template <int I>
Hook of_new() {
  return hook(Operator<I>::real, Operator<I>::make, kOperators);
}
template <int I>
Hook of_delete() {
  return hook(Operator<I>::real, Operator<I>::unmake, kNothing);
}

auto& hooks = *new std::map<std::string_view, Hook>{
    {"malloc", hook(real.malloc, counted_malloc<false>, kEverything, counted_malloc<true>)},
    {"calloc", hook(real.calloc, counted_calloc<false>, kEverything, counted_calloc<true>)},
    {"realloc", hook(real.realloc, counted_realloc<false>, kEverything, counted_realloc<true>,
                     counted_realloc<false, false>)},
    {"free", hook(real.free, counted_free, kNothing)},
    {"posix_memalign", hook(real.posix_memalign, counted_posix_memalign, kEverything)},
    {"aligned_alloc", hook(real.aligned_alloc, counted_aligned_alloc, kEverything)},
    {"memalign", hook(real.memalign, counted_memalign, kEverything)},
    {"_Znwm", of_new<0>()},
    {"_Znam", of_new<1>()},
    {"_ZnwmRKSt9nothrow_t", of_new<2>()},
    {"_ZnamRKSt9nothrow_t", of_new<3>()},
    {"_ZnwmSt11align_val_t", of_new<4>()},
    {"_ZnamSt11align_val_t", of_new<5>()},
    {"_ZdlPv", of_delete<6>()},
    {"_ZdaPv", of_delete<7>()},
    {"_ZdlPvm", of_delete<8>()},
    {"_ZdaPvm", of_delete<9>()},
    {"_ZdlPvSt11align_val_t", of_delete<10>()},
    {"_ZdaPvSt11align_val_t", of_delete<11>()},
    {"_ZdlPvmSt11align_val_t", of_delete<12>()},
    {"_ZdaPvmSt11align_val_t", of_delete<13>()}};

auto& shares = *new std::vector<std::pair<std::string, Share>>;  // by a pattern of the file's name

Share share_of(const Library& library) {
  const std::string file(library.file());
  for (const auto& [pattern, share] : shares)
    if (!fnmatch(pattern.c_str(), file.c_str(), 0)) return share;
  return kEverything;
}

void patch(const Library& library) {
  const Share share = share_of(library);
  library.visit_imports([&](const Import& import) {
    if (!import.foreign) return;
    if (share != kNothing && import.name == std::string_view("PyEval_SaveThread"))
      return overwrite(import.slot, reinterpret_cast<void*>(share == kPlans ? save_thread_to_plan
                                                                            : save_thread));
    if (share != kNothing && import.name == std::string_view("PyEval_RestoreThread"))
      return overwrite(import.slot, reinterpret_cast<void*>(restore_thread));
    if (share != kNothing) count_direct_gpu_calls(library, import);
    const auto at = hooks.find(import.name);
    if (at == hooks.end()) return;
    const Hook& hook = at->second;
    // A slot that is not bound yet leads into its own library. Any other is another allocator's.
    void* const now = *import.slot;
    if (!*hook.real || !(now == *hook.real || now == hook.bound || library.contains(now))) return;
    void* const counted = library.is_python() ? hook.for_python : hook.counted;
    // A slot that is left out must not lead through Python's own, which does count.
    void* const uncounted = hook.otherwise ? hook.otherwise : *hook.real;
    overwrite(import.slot, share >= hook.needs ? counted : uncounted);
  });
}

// Each list holds patterns for the names of libraries' files.
void count_native_memory(const std::vector<std::string>& left_out,
                         const std::vector<std::string>& only_operators,
                         const std::vector<std::string>& planners) {
  if (real.malloc) return patch_new_libraries();
  for (const std::string& pattern : left_out) shares.emplace_back(pattern, kNothing);
  for (const std::string& pattern : only_operators) shares.emplace_back(pattern, kOperators);
  for (const std::string& pattern : planners) shares.emplace_back(pattern, kPlans);
  for (auto& [name, hook] : hooks) {
    *hook.real = definition_of(name.data());
    hook.bound = dlsym(RTLD_DEFAULT, name.data());
  }
  patch_every_library(patch);
}

}  // namespace

void forget_native_block(uint64_t address) {
  if (Block* block = table.take(address)) release(block, true);
}

void bind_native_memory(nb::module_& m) {
  m.attr("LEAST_NATIVE_BYTES") = kLeastNativeBytes;
  m.def("count_native_memory", count_native_memory);
  m.def("take_may_have_planned", [] { return may_have_planned.exchange(false); });
  m.def("patch_new_libraries", patch_new_libraries);
}

}  // namespace devmem
