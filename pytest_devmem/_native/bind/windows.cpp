// Python's view of windows, and of blocks by origin. Python objects are never made under the
// ledger's lock: making one can start a collection, which frees arrays.
#include <array>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "attribution/stacks.hpp"
#include "attribution/threads.hpp"
#include "bind/op_rows.hpp"
#include "bind/rows.hpp"

namespace devmem {
namespace {

constexpr size_t kTimelineLines = 5;

RowType group_row, usage_row, live_row, timeline_row;

struct Alike {
  size_t operator()(const Held* block) const {
    return mix(block->origin.hash(), block->requester.callers);
  }
  bool operator()(const Held* a, const Held* b) const {
    return a->origin == b->origin && a->requester.callers == b->requester.callers &&
           a->requester.native_id == b->requester.native_id && a->collected == b->collected;
  }
};

// Blocks that differ only in size become one row. The thread `own` is given as 0.
nb::list grouped(const std::vector<Held>& blocks, uint32_t own) {
  struct Group {
    const Held* first;
    uint64_t bytes, blocks;
  };
  std::vector<Group> groups;
  std::unordered_map<const Held*, size_t, Alike, Alike> index;
  for (const Held& block : blocks) {
    const auto [at, fresh] = index.try_emplace(&block, groups.size());
    if (fresh) groups.push_back({&block, 0, 0});
    groups[at->second].bytes += block.bytes;
    groups[at->second].blocks++;
  }
  return rows(groups, [&](const Group& group) {
    const Origin& origin = group.first->origin;
    const auto [callers, thread, module] = group.first->requester;
    return group_row(origin.site, origin.op, to_python(origin.shape), group.bytes, group.blocks,
                     callers, thread == own ? 0 : thread, group.first->collected);
  });
}

// The sites of one line count together. Only the lines that held the most are given.
nb::object top_lines(const Timeline& timeline) {
  const std::vector<Timeline::Point> points = timeline.points();
  if (points.empty()) return nb::none();
  struct Line {
    SiteId site;
    std::vector<uint64_t> bytes;  // at each point
    uint64_t most;
  };
  std::vector<Line> lines;
  std::map<std::pair<std::string_view, int>, size_t> by_place;
  std::unordered_map<SiteId, size_t> by_site;
  for (size_t i = 0; i < points.size(); i++) {
    for (const auto& [id, bytes] : points[i].by_site) {
      const auto [at, fresh] = by_site.try_emplace(id);
      if (fresh)
        at->second =
            by_place.try_emplace({site(id).file, site(id).line}, lines.size()).first->second;
      if (at->second == lines.size())
        lines.push_back({id, std::vector<uint64_t>(points.size()), 0});
      Line& line = lines[at->second];
      line.most = std::max(line.most, line.bytes[i] += bytes);
    }
  }
  // Ties go by place, since the sites' numbers depend on what ran earlier.
  std::vector<const Line*> top;
  for (const auto& [place, index] : by_place) top.push_back(&lines[index]);
  std::stable_sort(top.begin(), top.end(), [](auto* a, auto* b) { return a->most > b->most; });
  top.resize(std::min(top.size(), kTimelineLines));
  std::vector<std::pair<SiteId, NameId>> origins;
  const auto origin_of = [&](const Timeline::Point& point) {
    const std::pair origin{point.site, point.op};
    const size_t at = std::find(origins.begin(), origins.end(), origin) - origins.begin();
    if (at == origins.size()) origins.push_back(origin);
    return at;
  };
  const auto column = [](const auto& items, auto field) { return nb::tuple(rows(items, field)); };
  const nb::tuple numbers = column(points, origin_of);
  return timeline_row(
      column(points, [](const auto& point) { return point.bytes; }), timeline.events(),
      column(top, [](const Line* line) { return line->site; }),
      column(top, [&](const Line* line) { return column(line->bytes, [](auto n) { return n; }); }),
      column(points, [](const auto& point) { return point.event; }),
      column(origins, [](const auto& each) { return nb::make_tuple(each.first, each.second); }),
      numbers, column(points, [](const auto& point) { return point.freed; }));
}

// The bytes of each purpose, by its number. It is empty if no block is a tensor.
std::vector<uint64_t> by_purpose(const std::vector<Held>& blocks) {
  std::array<uint64_t, kPurposes> bytes{};
  bool tensors = false;
  for (const Held& block : blocks) {
    bytes[static_cast<size_t>(block.purpose)] += block.bytes;
    tensors |= block.purpose != Purpose::none;
  }
  return {bytes.begin(), tensors ? bytes.end() : bytes.begin()};
}

// The bytes of each module and purpose.
nb::list by_module(const std::vector<Held>& blocks) {
  std::map<std::pair<ModuleId, Purpose>, uint64_t> bytes;
  for (const Held& block : blocks)
    if (block.requester.module) bytes[{block.requester.module, block.purpose}] += block.bytes;
  nb::list found;
  for (const auto& [key, size] : bytes) found.append(nb::make_tuple(key.first, key.second, size));
  return found;
}

// None if only the window's own thread allocated.
std::optional<uint64_t> thread_peaks(const Usage& usage) {
  uint64_t sum = 0;
  for (const auto& [thread, level] : usage.by_thread) sum += level.peak().bytes;
  return usage.by_thread.empty() ? std::nullopt : std::optional(sum);
}

// One row for each device on which the window saw anything.
nb::list usage_rows(const Window& window, nb::handle op_name) {
  const uint32_t opener = window.opener;
  nb::list devices;
  for (size_t device = 0; device < window.devices.size(); device++) {
    const Usage& usage = window.devices[device];
    const nb::list ops = op_rows(usage, op_name);
    if (!usage.total && !usage.allocations && !usage.transferred && !ops.size()) continue;
    devices.append(usage_row(
        device, to_python(usage.level.peak()), usage.level.live(), usage.total, usage.allocations,
        usage.allocations_low, usage.transferred, usage.transferred_low, usage.estimated,
        usage.unbounded ? nb::none() : nb::cast(usage.slack), grouped(usage.at_peak, opener),
        grouped(usage.retained, opener), ops, top_lines(usage.timeline), by_purpose(usage.at_peak),
        guesses_of(usage), usage.fullest, usage.fullest_high, usage.pooled, thread_peaks(usage),
        usage.arrays_peak, by_module(usage.at_peak), rows(usage.copies, [](const auto& item) {
          return nb::make_tuple(item.first, item.second.first, item.second.second);
        })));
  }
  return devices;
}

class OpenWindow {
 public:
  OpenWindow(bool with_curve, bool with_stacks, bool with_costs, uint32_t owner) {
    window_.with_costs = with_costs;
    window_.with_curve = with_curve;
    window_.with_stacks = with_stacks;
    window_.opener = owner ? owner : this_thread().op.requester.native_id;
    ledger.open(window_);
  }
  OpenWindow(const OpenWindow&) = delete;
  ~OpenWindow() { stop(); }

  void stop() {
    if (collecting_ == this) collecting_ = nullptr;
    if (std::exchange(open_, false)) ledger.close(window_);
  }
  nb::list close(nb::handle op_name) {
    if (std::exchange(read_, true)) throw std::runtime_error("the window is closed already");
    stop();
    const nb::list devices = usage_rows(window_, op_name);
    for (const Usage& usage : window_.devices) peak_serials_.push_back(usage.peak_serial);
    window_.devices.clear();
    return devices;
  }
  nb::list snapshot(nb::handle op_name) { return usage_rows(ledger.snapshot(window_), op_name); }

  // From now on, young garbage is collected when the window's live bytes pass `least`, and again
  // each time that they have doubled. Only one window can ask for this at a time.
  void collect_when_doubled(uint64_t least) {
    collecting_ = this;
    least_alarm_ = least;
    set_alarm();
  }

  bool with_stacks() const { return window_.with_stacks; }
  void pause() { ledger.pause(window_); }
  void resume() { ledger.resume(window_); }

  std::optional<std::vector<std::pair<uint64_t, uint64_t>>> history(int device) {
    const Device index = checked_device(device);
    const std::lock_guard guard(ledger.lock);
    const auto& events = window_.on(index).history;
    return events.size() < Usage::kHistory ? std::optional(events) : std::nullopt;
  }

  std::vector<uint64_t> events() {
    std::vector<uint64_t> counts;
    const std::lock_guard guard(ledger.lock);
    for (const Usage& usage : window_.devices) counts.push_back(usage.timeline.events());
    return counts;
  }

  nb::list survivors() {
    return rows(live_blocks(), [](const Block& block) {
      return live_row(block.device, block.address, to_python(block.size), block.origin.site,
                      block.origin.op, to_python(block.origin.shape), block.imported,
                      block.requester.callers);
    });
  }

  // Once the window is closed: runs a collection, and gives each device's blocks of the peak that
  // it has freed.
  nb::list collect() {
    const std::vector<Block> before = live_blocks();
    nb::module_::import_("gc").attr("collect")();
    std::unordered_set<uint64_t> left;
    for (const Block& block : live_blocks()) left.insert(block.serial);
    std::vector<std::vector<Held>> freed(peak_serials_.size());
    for (const Block& block : before)
      if (block.device < freed.size() && block.serial <= peak_serials_[block.device] &&
          !left.count(block.serial))
        freed[block.device].emplace_back(block, true);
    return rows(freed,
                [&](const std::vector<Held>& blocks) { return grouped(blocks, window_.opener); });
  }

 private:
  void set_alarm() {
    const std::lock_guard guard(ledger.lock);
    window_.alarm = least_alarm_;
    for (const Usage& usage : window_.devices)
      window_.alarm = std::max(window_.alarm, 2 * usage.level.live());
    // An allocator may not run Python code, so the interpreter does it at its next instruction.
    window_.on_alarm = [] { Py_AddPendingCall(collect_young, nullptr); };
  }
  static int collect_young(void*) {
    if (!collecting_) return 0;
    const nb::object gc = nb::steal(PyImport_ImportModule("gc"));
    const nb::object count =
        nb::steal(gc.is_valid() ? PyObject_CallMethod(gc.ptr(), "collect", "i", 0) : nullptr);
    if (collecting_) collecting_->set_alarm();
    return count.is_valid() ? 0 : -1;
  }

  std::vector<Block> live_blocks() const {
    std::vector<Block> blocks;
    ledger.visit([&](const Block& block) {
      if (window_.counts(block)) blocks.push_back(block);
      return block.serial >= window_.first;
    });
    return blocks;
  }

  Window window_;
  // The GIL guards these two.
  static inline OpenWindow* collecting_ = nullptr;
  uint64_t least_alarm_ = 0;
  std::vector<uint64_t> peak_serials_;  // by device
  bool open_ = true, read_ = false;
};

nb::list live_groups(int device) {
  const Device index = checked_device(device);
  std::vector<Held> blocks;
  ledger.visit([&](const Block& block) {
    if (block.device == index && !block.outer) blocks.emplace_back(block);
    return true;
  });
  return grouped(blocks, 0);
}

}  // namespace

void bind_windows(nb::module_& m) {
  group_row.define(m, "GroupRow", "site op shape bytes blocks callers thread collected");
  timeline_row.define(m, "TimelineRow",
                      "curve length lines by_line events origins origin_of freed");
  usage_row.define(m, "UsageRow",
                   "device peak live total allocations allocations_low transferred "
                   "transferred_low estimated slack at_peak retained ops timeline purposes "
                   "guesses fullest fullest_high pooled thread_peaks arrays_peak modules copies");
  define_op_rows(m);
  live_row.define(m, "LiveRow", "device address size site op shape imported callers");
  nb::class_<OpenWindow>(m, "Window")
      .def(nb::init<bool, bool, bool, uint32_t>(), "with_curve"_a, "with_stacks"_a = false,
           "with_costs"_a = true, "owner"_a = 0)
      .def_prop_ro("with_stacks", &OpenWindow::with_stacks)
      .def("stop", &OpenWindow::stop)
      .def("close", &OpenWindow::close, "op_name"_a = nb::none())
      .def("snapshot", &OpenWindow::snapshot)
      .def("collect_when_doubled", &OpenWindow::collect_when_doubled)
      .def("pause", &OpenWindow::pause)
      .def("resume", &OpenWindow::resume)
      .def("history", &OpenWindow::history)
      .def("events", &OpenWindow::events)
      .def("survivors", &OpenWindow::survivors)
      .def("collect", &OpenWindow::collect);
  // An exception in one of Python's exit handlers leaves the status 0. This runs after them all.
  m.def("exit_with_failure", [] { Py_AtExit([] { exit(1); }); });
  m.def("thread_id", [] { return this_thread().op.requester.native_id; });
  m.def("live_groups", live_groups);
  m.def("callers", sites_of);
  m.def("note_collection",
        [](const std::string& phase, nb::handle) { ledger.set_collecting(phase == "start"); });
  m.def("exchange_skipped_paths", [](const std::vector<nb::bytes>& prefixes) {
    std::vector<std::string> paths;
    for (const nb::bytes& prefix : prefixes) paths.emplace_back(prefix.c_str(), prefix.size());
    return rows(exchange_skipped_paths(std::move(paths)),
                [](const std::string& path) { return nb::bytes(path.data(), path.size()); });
  });
}

}  // namespace devmem
