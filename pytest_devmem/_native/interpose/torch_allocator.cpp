// Observes PyTorch's caching allocator for CUDA, and changes nothing that it does.
//
// The allocator reports each block to PyTorch's profiler, with its address and device. The size
// in that report includes any remainder too small to split off, which depends on earlier tests.
// The requested size therefore comes from a wrapper of the virtual function `allocate`.
#include <deque>
#include <exception>
#include <unordered_map>

#include "attribution/tensors.hpp"
#include "bind/bindings.hpp"
#include "card/backlog.hpp"
#include "card/occupancy.hpp"
#include "interpose/imports.hpp"
#include "interpose/native_memory.hpp"

namespace devmem {
namespace {

constexpr std::string_view kReport = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
constexpr std::string_view kDivisions =
    "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig24roundup_power2_divisionsEm";
constexpr size_t kAllocateSlot =
    2;  // c10::Allocator's first virtual function after its destructors
constexpr int8_t kCuda = 1;

struct TorchDevice {
  int8_t type, index;
};

// Stands for c10::DataPtr. A type with a destructor is built in the caller's storage, so the
// wrapper passes it on without knowing its size.
struct DataPtr {
  DataPtr(const DataPtr&) = delete;
  ~DataPtr();
};

DataPtr (*torch_allocate)(void*, size_t);
void (*torch_report)(void*, int64_t, size_t, size_t, TorchDevice);
size_t (*power2_divisions)(size_t);
void* const* current_allocator = nullptr;
void* observed_allocator = nullptr;
std::atomic<uint64_t> unreported{0};

// A dry run's model of a workspace, for which the next request of `request` bytes stands.
struct Model {
  uint64_t request, low;
  std::optional<uint64_t> high;
  NameId name;
};

// A library asks for the workspaces of several plans and uses one, so most models never apply.
// One lapses when its op ends, or after a few other requests where no op is known.
struct PendingModel {
  Model model;
  uint64_t op_serial, last_request;
};
constexpr uint64_t kPatience = 32;
constexpr size_t kMaxPending = 256;
thread_local std::deque<PendingModel> pending_models;
thread_local uint64_t requests = 0;
auto& lasting_models = *new std::unordered_map<uint64_t, Model>;  // under the ledger's lock

uint64_t op_serial(const Thread& thread) { return thread.call.depth ? thread.op.serial : 0; }

void model_request(uint64_t request, uint64_t low, std::optional<uint64_t> high, bool lasting,
                   const std::string& name) {
  if (low > request || high.value_or(request) < request)
    throw nb::value_error("a request must lie within its bounds");
  const Model model{request, low, high, intern_name(name)};
  if (lasting) {
    const std::lock_guard guard(ledger.lock);
    lasting_models.insert_or_assign(request, model);
    return;
  }
  if (pending_models.size() == kMaxPending) pending_models.pop_front();
  pending_models.push_back({model, op_serial(this_thread()), requests + kPatience});
}

std::optional<Model> take_model(const Thread& thread, uint64_t bytes) {
  requests++;
  const auto lapsed = [&](const PendingModel& pending) {
    return pending.last_request < requests ||
           (pending.op_serial && pending.op_serial != op_serial(thread));
  };
  while (!pending_models.empty() && lapsed(pending_models.front())) pending_models.pop_front();
  for (auto at = pending_models.begin(); at != pending_models.end(); ++at) {
    if (at->model.request != bytes) continue;
    const Model model = at->model;
    pending_models.erase(at);
    return model;
  }
  const std::lock_guard guard(ledger.lock);
  const auto at = lasting_models.find(bytes);
  return at == lasting_models.end() ? std::nullopt : std::optional(at->second);
}

// The setting `roundup_power2_divisions` cuts the range between two powers of two into steps.
uint64_t taken_for(uint64_t bytes) {
  const uint64_t divisions = power2_divisions ? power2_divisions(bytes) : 0;
  if (divisions < 2 || bytes <= kGpuUnit * divisions) return in_gpu_units(bytes);
  const uint64_t step =
      std::max<uint64_t>(1, (uint64_t{1} << (63 - __builtin_clzll(bytes))) / divisions);
  return (bytes + step - 1) / step * step;
}

Amount size_of_request(const Thread& thread, uint64_t bytes) {
  const std::optional<Model> model = take_model(thread, bytes);
  if (!model) return Amount::exactly(taken_for(bytes));
  Ledger::next_model() = {model->name, !model->high};
  return {taken_for(bytes), taken_for(model->low), taken_for(model->high.value_or(bytes)), 0};
}

void book(uint64_t address, Device device, uint64_t bytes, bool may_wait) {
  Thread& thread = this_thread();
  if (thread.in_upstream) return;  // CuPy takes its memory from PyTorch, and books it itself.
  Request request{address, size_of_request(thread, bytes), device};
  request.padding = request.size.bytes - std::min(request.size.bytes, in_gpu_units(bytes));
  if (request.size.modelled()) {
    request.purpose = Purpose::workspace;
    ledger.estimate(device,
                    Ledger::next_model().unbounded ? std::nullopt : std::optional<uint64_t>(0));
  }
  track_tensor(thread, request, may_wait);
}

// A call of `allocate`. Its block is booked as it returns, when the allocator's lock is free.
struct Allocation {
  static inline thread_local Allocation* current = nullptr;

  const size_t bytes;
  uint64_t address = 0;
  Device device = 0;
  Allocation* const outer = std::exchange(current, this);
  const int exceptions = std::uncaught_exceptions();

  ~Allocation() {
    current = outer;
    if (address) {
      book(address, device, bytes, true);
    } else if (bytes && std::uncaught_exceptions() == exceptions) {
      unreported++;  // With caching turned off, the memory comes straight from cudaMalloc.
    }
  }
};

// PyTorch goes on to an engine that needs less, if it cannot get a convolution's workspace.
bool has_a_fallback(uint64_t bytes) {
  static const NameId convolution = intern_name("cuDNN convolution");
  const std::lock_guard guard(ledger.lock);
  const auto at = lasting_models.find(bytes);
  return at != lasting_models.end() && at->second.name == convolution;
}

DataPtr allocate(void* allocator, size_t bytes) {
  Allocation allocation{bytes};
  for (bool first = true;; first = false) {
    Sparing sparing(first);
    try {
      return torch_allocate(allocator, bytes);
    } catch (const std::exception&) {
      if (has_a_fallback(bytes)) throw;
      if (sparing.might_fit) continue;
      const Thread& thread = this_thread();
      if (!thread.in_upstream) report_refusal(size_of_request(thread, bytes));
      throw;
    }
  }
}

// This runs under the allocator's lock. A thread with the GIL may be waiting for that lock.
void report(void* data, int64_t bytes, size_t allocated, size_t reserved, TorchDevice on) {
  torch_report(data, bytes, allocated, reserved, on);
  const auto address = reinterpret_cast<uint64_t>(data);
  const bool on_a_gpu = on.type == kCuda && on.index >= 0 && on.index + 1 < kDevices;
  if (on_a_gpu) ledger.set_torch_pool(on.index + 1, reserved);
  const bool lingers = bytes <= 0 && linger_while_streams_use(address, op_at_free());
  forget_allocator_events();
  if (lingers) return;
  if (bytes <= 0) return ledger.release_keyed(address, op_at_free());
  if (!on_a_gpu) {
    unreported++;
  } else if (Allocation* call = Allocation::current;
             call && !call->address && static_cast<size_t>(bytes) >= call->bytes) {
    call->address = address;
    call->device = on.index + 1;
  } else {
    book(address, on.index + 1, bytes, false);  // from `raw_alloc`
  }
}

// `variable` is the address of the pointer to the allocator. False if that is of another kind.
bool observe_allocator(uintptr_t variable) {
  if (observed_allocator) throw std::runtime_error("PyTorch's allocator is observed already");
  current_allocator = reinterpret_cast<void* const*>(variable);
  if (!*current_allocator) return false;
  void** functions = *static_cast<void***>(*current_allocator);
  const auto* type = static_cast<const std::type_info*>(functions[-1]);
  if (!type || std::string_view(type->name()).find("22NativeCachingAllocator") == kReport.npos)
    return false;
  void** report_slot = nullptr;
  for (const Library& library : Library::loaded()) {
    if (library.file() != "libc10_cuda.so") continue;
    library.visit_imports([&](const Import& import) {
      if (import.name == kReport) report_slot = import.slot;
      if (import.name == kDivisions)
        power2_divisions = reinterpret_cast<decltype(power2_divisions)>(*import.slot);
    });
  }
  if (!report_slot || !power2_divisions) return false;
  torch_report = reinterpret_cast<decltype(torch_report)>(*report_slot);
  torch_allocate = reinterpret_cast<decltype(torch_allocate)>(functions[kAllocateSlot]);
  overwrite(report_slot, reinterpret_cast<void*>(report));
  overwrite(&functions[kAllocateSlot], reinterpret_cast<void*>(allocate));
  observed_allocator = *current_allocator;
  return true;
}

// The fields of c10::DataPtr. PyTorch's allocator of pinned memory gives each the same deleter.
struct PinnedPointer {
  void* data;
  void (*deleter)(void*);
  void* context;
  TorchDevice device;
  ~PinnedPointer() {}  // With a destructor, it is returned as c10::DataPtr is.
};
PinnedPointer (*torch_allocate_pinned)(void*, size_t);
std::atomic<void (*)(void*)> torch_free_pinned;

void free_pinned(void* context) {
  ledger.release_keyed(reinterpret_cast<uint64_t>(context), op_at_free());
  torch_free_pinned.load()(context);
}

// The allocator rounds each request up to a power of two.
PinnedPointer allocate_pinned(void* allocator, size_t bytes) {
  PinnedPointer pointer = torch_allocate_pinned(allocator, bytes);
  const uint64_t taken = bytes > 1 ? uint64_t{2} << (63 - __builtin_clzll(bytes - 1)) : bytes;
  Thread& thread = this_thread();
  if (taken < kLeastNativeBytes || !pointer.context || thread.untracked) return pointer;
  torch_free_pinned = std::exchange(pointer.deleter, free_pinned);
  Request request{reinterpret_cast<uint64_t>(pointer.context), Amount::exactly(taken)};
  request.source = Source::native;
  track_tensor(thread, request, false);
  return pointer;
}

void observe_pinned_allocator(uintptr_t allocator) {
  void** functions = *reinterpret_cast<void***>(allocator);
  torch_allocate_pinned =
      reinterpret_cast<decltype(torch_allocate_pinned)>(functions[kAllocateSlot]);
  overwrite(&functions[kAllocateSlot], reinterpret_cast<void*>(allocate_pinned));
}

std::vector<uint64_t> cached_tensors() {
  std::vector<uint64_t> addresses;
  ledger.visit([&](const Block& block) {
    if (block.purpose == Purpose::cache) addresses.push_back(block.address);
    return true;
  });
  return addresses;
}

}  // namespace

void bind_torch_allocator(nb::module_& m) {
  nb::enum_<Purpose>(m, "Purpose")
      .value("none", Purpose::none)
      .value("parameters", Purpose::parameters)
      .value("buffers", Purpose::buffers)
      .value("gradients", Purpose::gradients)
      .value("optimiser_state", Purpose::optimiser_state)
      .value("activations", Purpose::activations)
      .value("in_graph", Purpose::in_graph)
      .value("backward_temporaries", Purpose::backward_temporaries)
      .value("optimiser_temporaries", Purpose::optimiser_temporaries)
      .value("workspace", Purpose::workspace)
      .value("convolution_workspace", Purpose::convolution_workspace)
      .value("cache", Purpose::cache);
  m.def("init_tensors",
        [](uintptr_t grad_enabled) { init_tensors(reinterpret_cast<bool (*)()>(grad_enabled)); });
  m.def("set_purpose",
        [](uint64_t address, Purpose purpose) { ledger.set_purpose(address, purpose); });
  m.def("exchange_purpose", [](Purpose now) { return std::exchange(this_thread().purpose, now); });
  m.def("set_stepping", set_stepping);
  m.def("cached_tensors", cached_tensors);
  m.def("observe_torch_allocator", observe_allocator);
  m.def("observe_pinned_allocator", observe_pinned_allocator);
  m.def("torch_allocator_is_observed",
        [] { return observed_allocator && *current_allocator == observed_allocator; });
  m.def("unreported_torch_blocks", [] { return unreported.load(); });
  m.def("model_request", model_request, "request"_a, "low"_a, "high"_a.none(), "lasting"_a,
        "name"_a = "");
}

}  // namespace devmem
