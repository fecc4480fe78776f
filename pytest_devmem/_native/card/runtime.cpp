// The CUDA calls that PyTorch makes all the time, or under its allocator's lock.
// They only pass their arguments on to the card, which has the rules.
#include <sys/mman.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "attribution/sites.hpp"
#include "card/stand_ins.hpp"
#include "card/torch_ops.hpp"
#include "ledger/records.hpp"

namespace devmem {
namespace {

constexpr int kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2, kInvalidConfiguration = 9,
              kInvalidDevice = 101, kNotReady = 600;

Card* card = nullptr;

// Devices

int get_device(int* device) {
  attach_new_libraries();  // An extension asks for the device before it launches a kernel.
  *device = simulated_device;
  return card->obstacle();
}

int count_devices(int* count) {
  const int status = card->initialise();
  *count = status ? 0 : card->gpus();
  return status;
}

int set_device(int device) {
  if (const int status = card->initialise()) return status;
  if (device < 0 || device >= card->gpus()) return kInvalidDevice;
  simulated_device = device;
  return kSuccess;
}

int device_by_number(int* device, int number) {
  *device = number;
  return kSuccess;
}

int can_access_peer(int* can, int device, int peer) {
  *can = device != peer;
  return kSuccess;
}

int memory_info(uint64_t* free, uint64_t* total) {
  if (const int status = card->initialise()) return status;
  std::tie(*free, *total) = card->free_and_total();
  return kSuccess;
}

// Device memory

int allocate(uint64_t* address, uint64_t size) {
  *address = 0;
  if (const int status = card->initialise(); status || !size) return status;
  if (size > kTorchBase) return kOutOfMemory;
  size = in_gpu_units(size);
  if (!card->charge(simulated_device, size)) return kOutOfMemory;
  if (!(*address = card->place(size, simulated_device))) card->refund(simulated_device, size);
  return *address ? kSuccess : kOutOfMemory;
}

int release(uint64_t address) {
  if (!address) return kSuccess;
  const auto allocation = card->remove(address);
  if (allocation && allocation->kind != Card::kManaged)  // That was never charged.
    card->refund(allocation->device, allocation->size);
  return allocation ? kSuccess : kInvalidValue;
}

int allocate_now(uint64_t* address, uint64_t size) {
  const int status = card->streams.check_unsafe_call();
  return status ? status : allocate(address, size);
}

int release_now(uint64_t address) {
  const int status = card->streams.check_unsafe_call();
  return status ? status : release(address);
}

int allocate_async(uint64_t* address, uint64_t size, uint64_t stream) {
  if (const int status = card->streams.admit(stream)) return status;
  const int status = allocate(address, size);
  if (const auto made = card->find(*address)) card->add_to_pool(made->device, made->size);
  return status;
}

int release_async(uint64_t address, uint64_t stream) {
  if (const int status = card->streams.admit(stream)) return status;
  if (const auto old = card->find(address)) card->add_to_pool(old->device, -old->size);
  return release(address);
}

// A pool's handle is its device's number plus one.
int default_pool(uint64_t* pool, int device) {
  *pool = device + 1;
  return kSuccess;
}

int pool_attribute(uint64_t pool, int attribute, uint64_t* value) {
  const auto bytes = card->pool_bytes(pool - 1, attribute);
  *value = bytes.value_or(0);
  return bytes ? kSuccess : kInvalidValue;
}

int set_pool_attribute(uint64_t pool, int attribute) {
  card->reset_pool_peak(pool - 1, attribute);
  return kSuccess;
}

// Expandable segments: addresses are reserved at once, and memory is charged piece by piece.

struct Piece {
  int device;
  uint64_t size;
};

int reserve_addresses(uint64_t* address, uint64_t size) {
  return (*address = card->place(size, simulated_device)) ? kSuccess : kOutOfMemory;
}

int free_addresses(uint64_t address) { return card->remove(address) ? kSuccess : kInvalidValue; }

int create_piece(Piece** piece, uint64_t size, const int* properties) {
  const int device = properties[3];  // CUmemAllocationProp::location.id
  if (device < 0 || device >= card->gpus()) return kInvalidDevice;
  if (!card->charge(device, size)) return kOutOfMemory;
  *piece = new Piece{device, size};
  return kSuccess;
}

int release_piece(Piece* piece) {
  card->refund(piece->device, piece->size);
  delete piece;
  return kSuccess;
}

// Host memory

int register_host(uint64_t address, uint64_t size) {
  if (const int status = card->streams.check_unsafe_call()) return status;
  card->add({address, size, simulated_device, Card::kPinned});
  return kSuccess;
}

int unregister_host(uint64_t address) {
  if (const int status = card->streams.check_unsafe_call()) return status;
  return free_addresses(address);
}

int allocate_host(void** address, uint64_t size) {
  if (const int status = card->streams.check_unsafe_call()) return status;
  size = std::max<uint64_t>(size, 1);
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (pages == MAP_FAILED) return kOutOfMemory;
  return register_host(reinterpret_cast<uint64_t>(*address = pages), size);
}

int release_host(void* address) {
  if (const int status = card->streams.check_unsafe_call()) return status;
  const auto allocation = card->remove(reinterpret_cast<uint64_t>(address));
  if (allocation) munmap(address, allocation->size);
  return allocation || !address ? kSuccess : kInvalidValue;
}

struct PointerAttributes {
  int kind, device;
  uint64_t on_device, on_host;
};

int pointer_attributes(PointerAttributes* attributes, uint64_t address) {
  if (const auto found = card->find(address))
    *attributes = {found->kind, found->device, address, found->kind == Card::kDevice ? 0 : address};
  else
    *attributes = {0, -2, 0, address};
  return kSuccess;
}

// Streams and events

int create_stream(uint64_t* stream, int flags, int priority) {
  *stream = card->streams.create(flags, priority);
  return kSuccess;
}
int create_stream_with_flags(uint64_t* stream, int flags) {
  return create_stream(stream, flags, 0);
}
int create_plain_stream(uint64_t* stream) { return create_stream(stream, 0, 0); }

int destroy_stream(uint64_t stream) {
  card->streams.destroy(stream);
  return kSuccess;
}

int stream_priority(uint64_t stream, int* priority) {
  *priority = card->streams.settings(stream).second;
  return kSuccess;
}

int priority_range(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return kSuccess;
}

int capture_info(uint64_t stream, int* state, uint64_t* number, uint64_t* graph) {
  int status;
  std::tie(status, *state) = card->streams.capture_status(stream);
  for (uint64_t* result : {number, graph})
    if (result) *result = card->streams.graph_of(stream);
  return status;
}
int is_capturing(uint64_t stream, int* status) {
  return capture_info(stream, status, nullptr, nullptr);
}

int exchange_capture_mode(int* mode) {
  std::swap(*mode, thread_capture_mode);
  return kSuccess;
}

int record_event(uint64_t event, uint64_t stream) { return card->streams.record(event, stream, 0); }

int record_for_allocator(uint64_t event, uint64_t stream) {
  note_allocator_event(card->streams.backlog, event);
  return record_event(event, stream);
}

int query_for_allocator(uint64_t event) {
  const int status = card->streams.query_event(event);
  return !status && card->streams.backlog.is_stalled(event) ? kNotReady : status;
}

int destroy_event(uint64_t event) {
  card->streams.forget_event(event);
  return kSuccess;
}

// A C function for a method of `Streams` that has the parameters of CUDA's call.
template <auto method, typename... Arguments>
int on_streams(Arguments... arguments) {
  return (card->streams.*method)(arguments...);
}

// Work. It computes nothing, and is finished as soon as it is admitted.

int admit_work(uint64_t stream) {
  const int status = card->streams.admit(stream);
  return status ? status : note_launch();
}

int fill(uint64_t) { return admit_work(0); }
int fill_async(uint64_t, int, uint64_t, uint64_t stream) { return admit_work(stream); }

struct Configuration {  // the start of cudaLaunchConfig_t
  Dims grid, block;
  uint64_t shared, stream;
};

// `kernel<<<...>>>(arguments)` pushes its configuration, and pops it once the arguments are
// evaluated. It has no result, so its caller asks for the last error.
thread_local std::vector<Configuration> configurations;
thread_local int last_error = kSuccess;

int push_configuration(Dims grid, Dims block, uint64_t shared, uint64_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return kSuccess;
}

int pop_configuration(Dims* grid, Dims* block, uint64_t* shared, uint64_t* stream) {
  if (configurations.empty()) return kInvalidConfiguration;
  const Configuration& top = configurations.back();
  std::tie(*grid, *block, *shared, *stream) = std::tie(top.grid, top.block, top.shared, top.stream);
  configurations.pop_back();
  return kSuccess;
}

int take_last_error() { return std::exchange(last_error, kSuccess); }
int peek_at_last_error() { return last_error; }

// A kernel's handle is its address, by which its attributes are set.
int kernel_handle(uint64_t* handle, uint64_t kernel) {
  *handle = kernel;
  return kSuccess;
}

int set_kernel_attribute(uint64_t kernel, int attribute, int value) {
  constexpr int kMostDynamicShared = 8;
  const bool refused = attribute == kMostDynamicShared && !card->request_shared(kernel, value, 0);
  return refused ? kInvalidValue : kSuccess;
}

int launch(uint64_t kernel, Dims grid, Dims block, void*, uint64_t shared, uint64_t stream) {
  const bool fits = card->launch_problem(kernel, {grid, block, shared}).empty();
  const int status = fits ? admit_work(stream) : kInvalidConfiguration;
  if (status) last_error = status;
  return status;
}

int launch_configured(const Configuration* given, uint64_t kernel) {
  return launch(kernel, given->grid, given->block, nullptr, given->shared, given->stream);
}

int launch_by_driver(uint64_t kernel, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t x,
                     uint32_t y, uint32_t z, uint32_t shared, uint64_t stream) {
  const LaunchShape shape{{grid_x, grid_y, grid_z}, {x, y, z}, shared};
  return card->launch_problem(kernel, shape).empty() ? admit_work(stream) : kInvalidValue;
}

// The driver

int context_state(int, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return kSuccess;
}

int driver_error_text(int, const char** text) {
  *text = "an error of the simulated card";
  return kSuccess;
}

int driver_function(const char* name, void** function, uint64_t, int* found) {
  *function = stand_in_for(name);
  if (found) *found = !*function;
  return kSuccess;
}
int driver_function_by_version(const char* name, void** function, unsigned, uint64_t, int* found) {
  return driver_function(name, function, 0, found);
}

template <typename Function>
void add(const char* pattern, Function* function) {
  add_stand_in(pattern, {StandIn::Kind::native, reinterpret_cast<intptr_t>(function)});
}

}  // namespace

Card& attached_card() { return *card; }

void add_runtime_stand_ins(Card& shared) {
  card = &shared;
  lingering_cause = intern_name("record_stream");
  add("cudaGetDevice", get_device);
  for (const char* name : {"cudaGetDeviceCount", "cuDeviceGetCount"}) add(name, count_devices);
  add("cudaSetDevice", set_device);
  add("cuDeviceGet", device_by_number);
  add("cudaDeviceCanAccessPeer", can_access_peer);
  add("cudaMemGetInfo", memory_info);
  add("cudaMalloc", allocate_now);
  add("cudaFree", release_now);
  add("cudaMallocAsync", allocate_async);
  add("cudaFreeAsync", release_async);
  add("cudaDeviceGetDefaultMemPool", default_pool);
  add("cudaMemPoolGetAttribute", pool_attribute);
  add("cudaMemPoolSetAttribute", set_pool_attribute);
  add("cuMemAddressReserve", reserve_addresses);
  add("cuMemAddressFree", free_addresses);
  add("cuMemCreate", create_piece);
  add("cuMemRelease", release_piece);
  add("cudaHostAlloc", allocate_host);
  add("cudaFreeHost", release_host);
  add("cudaHostRegister", register_host);
  add("cudaHostUnregister", unregister_host);
  add("cudaPointerGetAttributes", pointer_attributes);
  add("cudaStreamCreate", create_plain_stream);
  add("cudaStreamCreateWithFlags", create_stream_with_flags);
  add("cudaStreamCreateWithPriority", create_stream);
  add("cudaStreamDestroy", destroy_stream);
  add("cudaStreamGetPriority", stream_priority);
  add("cudaDeviceGetStreamPriorityRange", priority_range);
  add("cudaStreamIsCapturing", is_capturing);
  add("cudaStreamGetCaptureInfo*", capture_info);
  add("cudaStreamBeginCapture", on_streams<&Streams::begin_capture, uint64_t, int>);
  add("cudaThreadExchangeStreamCaptureMode", exchange_capture_mode);
  add("cudaEventRecord", record_event);
  add("cudaEventRecordWithFlags", on_streams<&Streams::record, uint64_t, uint64_t, unsigned>);
  add("cudaStreamWaitEvent", on_streams<&Streams::wait, uint64_t, uint64_t, unsigned>);
  add("cudaEventDestroy", destroy_event);
  add("cudaDeviceSynchronize", on_streams<&Streams::synchronize_device>);
  add("cudaStreamSynchronize", on_streams<&Streams::synchronize_stream, uint64_t>);
  add("cudaEventSynchronize", on_streams<&Streams::synchronize_event, uint64_t>);
  add("cudaStreamQuery", on_streams<&Streams::query_stream, uint64_t>);
  add("cudaEventQuery", on_streams<&Streams::query_event, uint64_t>);
  add("allocator:cudaEventRecord", record_for_allocator);
  add("allocator:cudaEventRecordWithFlags", record_for_allocator);
  add("allocator:cudaEventQuery", query_for_allocator);
  add("cudaMemset", fill);
  add("cudaMemsetAsync", fill_async);
  add("__cudaPushCallConfiguration", push_configuration);
  add("__cudaPopCallConfiguration", pop_configuration);
  add("__cudaGetKernel", kernel_handle);
  add("cudaGetLastError", take_last_error);
  add("cudaPeekAtLastError", peek_at_last_error);
  for (const char* name : {"cudaFuncSetAttribute", "cuFuncSetAttribute"})
    add(name, set_kernel_attribute);
  for (const char* name : {"__cudaLaunchKernel", "cudaLaunchKernel", "cudaLaunchCooperativeKernel"})
    add(name, launch);
  add("cudaLaunchKernelExC", launch_configured);
  for (const char* name : {"cuLaunchKernel", "cuLaunchCooperativeKernel"})
    add(name, launch_by_driver);
  add("cuDevicePrimaryCtxGetState", context_state);
  add("cuGetErrorString", driver_error_text);
  add("cuGetErrorName", driver_error_text);
  add("cudaGetDriverEntryPoint", driver_function);
  add("cudaGetDriverEntryPointByVersion", driver_function_by_version);
}

}  // namespace devmem
