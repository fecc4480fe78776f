// Host allocators under the ledger: NumPy's data handler, and PyTorch's alloc and free.
#include "attribution/operands.hpp"
#include "attribution/tensors.hpp"
#include "bind/rows.hpp"
#include "interpose/host_debug.hpp"
#include "interpose/native_memory.hpp"

namespace devmem {
namespace {

// NumPy's PyDataMem_Handler and the start of its array struct. Both are public ABI;
// declaring them here lets one build serve NumPy 1 and 2.
struct Functions {
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};
struct Handler {
  char name[127];
  uint8_t version;
  Functions functions;
};
struct Array {
  PyObject_HEAD
  char* data;
  int ndim;
  Py_ssize_t *dims, *strides;
  PyObject *base, *dtype;
};
constexpr int kArrayType = 2, kSetHandler = 304, kGetHandler = 305, kDefaultHandler = 306;

void** api = nullptr;
Functions numpy;
PyObject* (*numpy_set_handler)(PyObject*);
uint64_t foreign_handlers = 0;
using NewbornArray = Newborn<Array>;

std::atomic<uint8_t> debug_modes{0};
std::atomic<bool> ever_debugged{false};
std::vector<debug::Overwrite>& overwrites = *new std::vector<debug::Overwrite>;  // ledger's lock

uint64_t address_of(const void* data) { return reinterpret_cast<uint64_t>(data); }

inline bool read_shape(const Array& array, Shape& shape) {
  if (!array.dtype || (array.ndim && !array.dims)) return false;
  read_dtype(array.dtype, shape);
  shape.set_dims(array.ndim, [&](int i) { return array.dims[i]; });
  return true;
}

bool describe_array(PyObject* object, Operand& operand) {
  const auto* array = reinterpret_cast<Array*>(object);
  operand.address = address_of(array->data);
  operand.device = 0;
  return read_shape(*array, operand.shape);
}

// Books new memory. `raw` includes the guards of `modes`. A block that has moved keeps its
// `earlier` site if no other can be found, as happens without the GIL when op hooks are off.
[[gnu::flatten]] void* book(void* raw, size_t size, uint8_t modes, bool zeroed, bool for_newborn,
                            SiteId earlier = 0) noexcept {
  if (!raw) return nullptr;
  char* data = static_cast<char*>(raw) + debug::pad(modes);
  if (modes & debug::kGuard) debug::write_guards(data, size);
  if (modes & debug::kNan && !zeroed) std::memset(data, debug::kNanByte, size);
  Request request;  // Braces would also zero the shape's dimensions, at a tenth of our cost.
  request.address = address_of(data);
  request.size = Amount::exactly(size);
  request.debug = modes;
  request.origin.site = earlier;
  Thread& thread = this_thread();
  if (thread.untracked) {
    if (!modes) return data;
    request.charged = false;  // The ledger still has to know that the block has guards.
  }
  const bool gil = holds_gil(thread);
  if (auto* array = reinterpret_cast<Array*>(for_newborn && gil ? NewbornArray::take() : nullptr)) {
    Shape& shape = request.origin.shape;
    if (!array->data && read_shape(*array, shape) && std::max<uint64_t>(1, shape.bytes()) != size)
      shape = {};
  }
  track_keyed(thread, gil, request);
  return data;
}

size_t padded(size_t size, uint8_t modes) {
  return std::max(size, size + 2 * debug::pad(modes));  // an overflow fails as the size itself
}

void* numpy_malloc(size_t size) {
  return unbooked(size, [&] { return numpy.malloc(numpy.context, size); });
}

[[gnu::noinline]] void* malloc_with(uint8_t modes, size_t size) {
  return book(numpy_malloc(padded(size, modes)), size, modes, false, true);
}

[[gnu::flatten]] void* tracked_malloc(void*, size_t size) {
  const uint8_t modes = debug_modes.load(std::memory_order_relaxed);
  if (!modes) return book(numpy_malloc(size), size, 0, false, true);
  return malloc_with(modes, size);
}

void* tracked_calloc(void*, size_t count, size_t each) {
  const uint8_t modes = debug_modes.load(std::memory_order_relaxed);
  size_t size;
  if (__builtin_mul_overflow(count, each, &size)) return nullptr;
  void* raw = unbooked(size, [&] { return numpy.calloc(numpy.context, padded(size, modes), 1); });
  return book(raw, size, modes, true, true);
}

void check_guards(const Block& block) {
  const std::lock_guard guard(ledger.lock);
  debug::check_guards(block, overwrites);
}

// May run without the GIL.
void* tracked_realloc(void*, void* data, size_t size) {
  Op* op = op_at_free();
  // Out of the map first: another thread may get this address as soon as it is free.
  Block* old = ledger.unkey(address_of(data));
  const uint8_t modes = old ? old->debug : 0;
  const size_t pad = debug::pad(modes), kept = old ? old->size.bytes : size;
  const SiteId site = old ? old->origin.site : 0;
  if (modes) check_guards(*old);
  void* const old_raw = pad ? static_cast<char*>(data) - pad : data;
  char* raw = static_cast<char*>(
      unbooked(size, [&] { return numpy.realloc(numpy.context, old_raw, padded(size, modes)); }));
  if (old) raw ? ledger.release(old, op) : ledger.rekey(old);
  if (raw && modes & debug::kNan && size > kept)
    std::memset(raw + pad + kept, debug::kNanByte, size - kept);
  return book(raw, size, modes, true, false, site);
}

// NumPy may pass NULL or a wrong size, and arrays older than the ledger come through here too.
[[gnu::flatten]] void tracked_free(void*, void* data, size_t size) {
  if (!ever_debugged.load(std::memory_order_relaxed)) {
    ledger.release_keyed(address_of(data), op_at_free());
  } else if (Block* block = ledger.unkey(address_of(data))) {
    if (block->debug) {
      check_guards(*block);
      if (block->debug & debug::kNan) std::memset(data, debug::kNanByte, block->size.bytes);
      data = static_cast<char*>(data) - debug::pad(block->debug);
      size = padded(block->size.bytes, block->debug);
    }
    ledger.release(block, op_at_free());
  }
  numpy.free(numpy.context, data, size);
}

PyObject* default_handler() { return *static_cast<PyObject**>(api[kDefaultHandler]); }

PyObject* noticing_set_handler(PyObject* handler) {
  foreign_handlers += handler && handler != default_handler();
  return numpy_set_handler(handler);
}

// Handlers are per context, so installing one would miss other threads. Editing the default
// handler reaches them all, and keeps its small-block cache and huge-page hint.
void track_numpy(nb::handle api_capsule, int major) {
  if (api) return;
  void** table = static_cast<void**>(PyCapsule_GetPointer(api_capsule.ptr(), nullptr));
  if (!table) throw nb::python_error();
  auto* handler = static_cast<Handler*>(
      PyCapsule_GetPointer(*static_cast<PyObject**>(table[kDefaultHandler]), "mem_handler"));
  if (!handler) throw nb::python_error();
  if (handler->version != 1) throw nb::type_error("unknown version of the memory handler");
  api = table;
  set_numpy_abi(major);
  auto* type = numpy_array_type = static_cast<PyTypeObject*>(api[kArrayType]);
  add_array_type(type, describe_array, nullptr);
  NewbornArray::watch(type, type);
  numpy = handler->functions;
  overwrite(&handler->functions.free, reinterpret_cast<void*>(tracked_free));
  overwrite(&handler->functions.realloc, reinterpret_cast<void*>(tracked_realloc));
  overwrite(&handler->functions.calloc, reinterpret_cast<void*>(tracked_calloc));
  overwrite(&handler->functions.malloc, reinterpret_cast<void*>(tracked_malloc));
  numpy_set_handler = reinterpret_cast<PyObject* (*)(PyObject*)>(api[kSetHandler]);
  overwrite(&api[kSetHandler], reinterpret_cast<void*>(noticing_set_handler));
}

// Goes up whenever another handler is set, and at each call while one is in force.
uint64_t foreign_handler_count() {
  const nb::object handler = nb::steal(reinterpret_cast<PyObject* (*)()>(api[kGetHandler])());
  if (!handler) throw nb::python_error();
  return foreign_handlers += handler.ptr() != default_handler();
}

void* (*plain_alloc)(size_t);
void (*plain_free)(void*);

// PyTorch allocates on the host under many of its locks, so this never waits for the GIL.
void* tracked_plain_alloc(size_t size) {
  void* data = plain_alloc(size);
  Request request{address_of(data), Amount::exactly(size)};
  const bool helps_us = untracked_threads && !PyGILState_GetThisThreadState();
  if (Thread& thread = this_thread(); data && !thread.untracked && !helps_us)
    track_tensor(thread, request, false);
  return data;
}

void tracked_plain_free(void* data) {
  ledger.release_keyed(address_of(data), op_at_free());
  plain_free(data);
}

RowType overwrite_row;

nb::list take_overwrites() {
  ledger.visit([](const Block& block) {
    debug::check_guards(block, overwrites);
    return true;
  });
  std::vector<debug::Overwrite> found;
  {
    const std::lock_guard guard(ledger.lock);
    found.swap(overwrites);
  }
  return rows(found, [](const debug::Overwrite& item) {
    return overwrite_row(item.origin.site, item.size, item.before, item.after);
  });
}

}  // namespace

void bind_host_memory(nb::module_& m) {
  overwrite_row.define(m, "OverwriteRow", "site size before after");
  m.def("track_numpy", track_numpy);
  m.def("foreign_handler_count", foreign_handler_count);
  m.def("wrap_host_allocator", [](uintptr_t alloc, uintptr_t free) {
    if (plain_alloc) throw std::runtime_error("a host allocator is wrapped already");
    plain_alloc = reinterpret_cast<void* (*)(size_t)>(alloc);
    plain_free = reinterpret_cast<void (*)(void*)>(free);
    return std::pair(reinterpret_cast<uintptr_t>(tracked_plain_alloc),
                     reinterpret_cast<uintptr_t>(tracked_plain_free));
  });
  m.def("set_host_debug", [](bool guard, bool nan) {
    if (guard || nan) ever_debugged = true;
    debug_modes = (guard ? debug::kGuard : 0) | (nan ? debug::kNan : 0);
  });
  m.def("take_overwrites", take_overwrites);
}

}  // namespace devmem
