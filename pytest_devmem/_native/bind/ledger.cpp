// Python's view of the ledger. Python objects are never made under the ledger's lock:
// making one can start a collection, which frees arrays.
#include <array>

#include "attribution/operands.hpp"
#include "attribution/threads.hpp"
#include "bind/rows.hpp"
#include "interpose/native_memory.hpp"

namespace devmem {
namespace {

RowType shape_row, amount_row, totals_row, stats_row, extent_row, guess_row;
std::atomic<PyObject*> refusal_listener{nullptr};

nb::object to_python(const WorkspaceModel& model, const Origin& origin, const Amount& size) {
  return guess_row(model.name, origin.site, origin.op, to_python(size), model.unbounded, 0, 0,
                   true);
}

nb::list live_guesses(int device) {
  std::vector<Block> blocks;
  ledger.visit([&](const Block& block) {
    if (block.device == device && block.size.modelled()) blocks.push_back(block);
    return true;
  });
  return rows(blocks,
              [](const Block& block) { return to_python(block.model, block.origin, block.size); });
}

// A block booked from Python. It is released when this object dies.
class Booking {
 public:
  Booking(int device, uint64_t address, uint64_t bytes, Source source) {
    const Device index = checked_device(device);
    // An allocator that is serving an array takes this memory, and the array is booked itself.
    if (source == Source::direct && this_thread().in_upstream) return;
    if (!index && address) forget_native_block(address);
    Request request{address, Amount::exactly(index ? in_gpu_units(bytes) : bytes), index};
    request.source = source;
    block_ = track(request);
  }
  Booking(const Booking&) = delete;
  ~Booking() { release(); }
  void release() {
    if (Block* block = std::exchange(block_, nullptr)) ledger.release(block, op_at_free());
  }

 private:
  Block* block_ = nullptr;
};

nb::object gpu_block_at(uint64_t address) {
  const std::optional<Block> found = ledger.gpu_block_at(address);
  if (!found) return nb::none();
  return extent_row(found->serial, found->address, found->size.bytes);
}

nb::object gpu_array_at(uint64_t address) {
  const std::optional<Block> found = ledger.gpu_block_at(address);
  return found ? to_python(found->origin.shape) : nb::none();
}

// What a library caches, such as a workspace, is left out: an earlier test may have made it.
uint64_t gpu_bytes_among(const std::vector<std::pair<uint64_t, uint64_t>>& serials,
                         uint64_t largest) {
  uint64_t bytes = 0;
  ledger.visit([&](const Block& block) {
    const auto has_it = [&](auto range) {
      return range.first <= block.serial && block.serial < range.second;
    };
    if (block.device && block.purpose != Purpose::cache && block.source != Source::pool &&
        block.size.bytes <= largest && std::any_of(serials.begin(), serials.end(), has_it))
      bytes += block.size.bytes;
    return true;
  });
  return bytes;
}

nb::list gpu_blocks() {
  std::vector<std::array<uint64_t, 3>> found;
  ledger.visit([&](const Block& block) {
    if (block.device && block.source != Source::pool)
      found.push_back({block.serial, block.address, block.size.bytes});
    return true;
  });
  nb::list rows;
  for (const auto& [serial, address, size] : found) rows.append(extent_row(serial, address, size));
  return rows;
}

}  // namespace

void report_refusal(const Amount& size, nb::handle error) {
  const nb::handle listener = refusal_listener.load();
  if (!listener) return;
  const WorkspaceModel model = size.modelled() ? Ledger::next_model() : WorkspaceModel{};
  const nb::gil_scoped_acquire gil;
  try {
    listener(to_python(model, {find_caller().site, 0, {}}, size), error ? "cupy" : "torch");
  } catch (nb::python_error& failure) {
    failure.discard_as_unraisable(listener);  // The allocator's own error is on its way.
  }
}

nb::object to_python(const Amount& amount) {
  return amount_row(amount.bytes, amount.low, amount.high, amount.unmodelled);
}

nb::list guesses_of(const Usage& usage) {
  nb::list found;
  for (const auto& [key, guess] : usage.guesses)
    found.append(guess_row(key.first, key.second, guess.op, to_python(guess.size), guess.unbounded,
                           guess.allocations, guess.transferred,
                           guess.high_serial == usage.high_serial));
  return found;
}

nb::object to_python(const Shape& shape) {
  if (!shape.kind) return nb::none();
  nb::list dims;
  for (int i = 0; i < shape.ndim; i++) dims.append(shape.dims[i]);
  return shape_row(shape.kind & 0x7f, shape.itemsize, nb::tuple(dims));
}

nb::object to_python(const OpTotals& op) {
  return totals_row(static_cast<int>(op.category), op.occurrences, op.flops, op.read, op.written,
                    op.allocated, op.workspace, to_python(op.peak));
}

void bind_ledger(nb::module_& m) {
  shape_row.define(m, "Shape", "kind itemsize dims");
  amount_row.define(m, "Amount", "bytes low high unmodelled");
  totals_row.define(m, "OpTotals",
                    "category occurrences flops read written allocated workspace peak");
  guess_row.define(m, "GuessRow", "name site op size unbounded allocations transferred at_high");
  stats_row.define(m, "DeviceStats", "current peak num_allocs largest_alloc_size");
  extent_row.define(m, "Extent", "serial address size");
  nb::enum_<Source>(m, "Source")
      .value("array", Source::array)
      .value("native", Source::native)
      .value("direct", Source::direct)
      .value("pool", Source::pool);
  nb::class_<Booking>(m, "Booking")
      .def(nb::init<int, uint64_t, uint64_t, Source>(), "device"_a, "address"_a, "size"_a,
           "source"_a = Source::array)
      .def("release", &Booking::release);

  m.def("memory_info", [](int device) {
    const DeviceStats stats = ledger.stats(checked_device(device));
    return stats_row(stats.current, stats.peak, stats.num_allocs, stats.largest_alloc_size);
  });
  m.def("pooled", [](int device) { return ledger.pooled(checked_device(device)); });
  m.def("set_torch_pool",
        [](int device, uint64_t bytes) { ledger.set_torch_pool(checked_device(device), bytes); });
  m.def("add_to_other_pools", [](int device, int64_t bytes) {
    ledger.add_to_other_pools(checked_device(device), bytes);
  });
  m.def("reset_stats", [](int device) { ledger.reset_stats(checked_device(device)); });
  m.def("reset_all_stats", [] {
    for (uint64_t used = ledger.ever_touched(); used; used &= used - 1)
      ledger.reset_stats(__builtin_ctzll(used));
  });
  m.def("touched", [] { return ledger.exchange_touched(~uint64_t{0}, 0); });
  m.def("touch", [](uint64_t devices) { ledger.exchange_touched(~uint64_t{0}, devices); });
  m.def("exchange_touched", [](uint64_t devices) { return ledger.exchange_touched(0, devices); });
  m.def("ever_touched", [] { return ledger.ever_touched(); });
  m.def("track_transfer", [](int device, uint64_t bytes, uint64_t from, uint64_t to, int64_t ns) {
    track_transfer(checked_device(device), bytes, from, to, ns);
  });
  m.def("gpu_block_at", gpu_block_at);
  m.def("gpu_array_at", gpu_array_at);
  m.def("gpu_blocks", gpu_blocks);
  m.def("gpu_bytes_among", gpu_bytes_among);
  m.def("next_serial", [] { return ledger.next_serial(); });
  m.def("set_in_doubt", [](bool in_doubt) { ledger.set_in_doubt(in_doubt); });
  m.def(
      "mark_estimated",
      [](int device, std::optional<uint64_t> slack) {
        ledger.estimate(checked_device(device), slack);
      },
      "device"_a, "slack"_a.none());
  m.def("expect_workspace", [](uint64_t request, uint64_t bytes, uint64_t low, uint64_t high) {
    this_thread().estimate = Estimate{request, {bytes, low, high, 0}};
  });
  m.def("name_workspace", [](const std::string& name, bool unbounded) {
    Ledger::next_model() = {intern_name(name), unbounded};
  });
  m.def("may_repeat", [](int device, const std::string& name, uint64_t bytes, uint64_t allocations,
                         uint64_t transferred) {
    ledger.may_repeat(checked_device(device), intern_name(name), find_caller().site,
                      {0, {0, 0, bytes, 0}, false, allocations, transferred});
  });
  m.def("live_guesses", live_guesses);
  m.def("guess_since", [](uint64_t serial) -> nb::object {
    const std::optional<Block> block = ledger.latest_guess();
    if (!block || block->serial < serial) return nb::none();
    return to_python(block->model, block->origin, block->size);
  });
  m.def("on_refusal", [](nb::handle listener) { refusal_listener = listener.inc_ref().ptr(); });
  m.def("cancel_workspace", [] { this_thread().estimate.reset(); });
}

}  // namespace devmem
