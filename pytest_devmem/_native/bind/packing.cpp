// Offline packing of buffer intervals: largest first, each into the tightest gap.
// It is off the allocation path, but in Python it takes a minute for a million buffers.
#include <nanobind/stl/tuple.h>

#include <numeric>

#include "bind/bindings.hpp"

namespace devmem {
namespace {

using Span = std::pair<uint64_t, uint64_t>;                 // [from, to)
using Interval = std::tuple<uint64_t, uint64_t, uint64_t>;  // start, end, size

// Sorted address spans, merged where they touch. Merging is what keeps the lists short.
void insert(std::vector<Span>& spans, Span span) {
  auto first = std::lower_bound(spans.begin(), spans.end(), span.first,
                                [](const Span& s, uint64_t at) { return s.second < at; });
  auto last = first;
  for (; last != spans.end() && last->first <= span.second; ++last)
    span = {std::min(span.first, last->first), std::max(span.second, last->second)};
  if (first == last) {
    spans.insert(first, span);
  } else {
    *first = span;
    spans.erase(first + 1, last);
  }
}

// A segment tree over time. Each node knows the addresses taken during all of its stretch,
// and those taken during any of it.
class Occupancy {
 public:
  explicit Occupancy(size_t moments) {
    while (leaves_ < moments) leaves_ *= 2;
    nodes_.resize(2 * leaves_);
  }

  void announce(size_t from, size_t to) {
    visit(1, 0, leaves_, from, to, [](Node& node, bool covered) { node.asked |= covered; });
  }

  // Intervals come in order of size, so their nodes are rarely in the cache. This starts to load
  // the nodes around both ends of one, or else the lists of nodes that were loaded before.
  // It is inlined because GCC drops a call that does nothing but prefetch.
  [[gnu::always_inline]] void prefetch(const Interval& interval, bool lists) const {
    const auto [from, to, size] = interval;
    if (from >= to) return;
    for (size_t left = leaves_ + from, right = leaves_ + to - 1; left > 1; left /= 2, right /= 2) {
      for (const size_t index : {left, left | 1, right & ~size_t{1}, right}) {
        const Node& node = nodes_[index];
        if (!lists) {
          __builtin_prefetch(&node);
        } else if (node.asked) {
          __builtin_prefetch(node.all.data());
          __builtin_prefetch(node.any.data());
        }
      }
    }
  }

  uint64_t place(size_t from, size_t to, uint64_t size) {
    taken_.clear();
    visited_.clear();
    visit(1, 0, leaves_, from, to, [&](Node& node, bool covered) {
      if (!node.asked) return;
      visited_.emplace_back(&node, covered);
      const auto& spans = covered ? node.any : node.all;
      taken_.insert(taken_.end(), spans.begin(), spans.end());
    });
    std::sort(taken_.begin(), taken_.end(),
              [](const Span& a, const Span& b) { return a.first < b.first; });
    uint64_t top = 0, best = 0, best_gap = UINT64_MAX;
    for (const auto& [low, high] : taken_) {
      if (low >= top + size && low - top < best_gap) best = top, best_gap = low - top;
      top = std::max(top, high);
    }
    const uint64_t offset = best_gap == UINT64_MAX ? top : best;
    for (const auto& [node, covered] : visited_) {
      insert(node->any, {offset, offset + size});
      if (covered) insert(node->all, {offset, offset + size});
    }
    return offset;
  }

 private:
  struct alignas(64) Node {
    std::vector<Span> all, any;
    bool asked = false;  // some interval covers it; only then are its lists used
  };

  template <typename Visit>
  void visit(size_t node, size_t low, size_t high, size_t from, size_t to, const Visit& action) {
    if (to <= low || high <= from) return;
    const bool covered = from <= low && high <= to;
    action(nodes_[node], covered);
    if (covered) return;
    visit(2 * node, low, (low + high) / 2, from, to, action);
    visit(2 * node + 1, (low + high) / 2, high, from, to, action);
  }

  size_t leaves_ = 1;
  std::vector<Node> nodes_;
  std::vector<Span> taken_;
  std::vector<std::pair<Node*, bool>> visited_;
};

// Intervals that overlap all hold the last start before the first of them ends.
std::vector<uint64_t> last_starts(const std::vector<Interval>& intervals) {
  std::vector<uint64_t> starts, last;
  for (const auto& [start, end, size] : intervals) starts.push_back(start);
  std::sort(starts.begin(), starts.end());
  for (const auto& [start, end, size] : intervals)
    if (start < end) last.push_back(std::lower_bound(starts.begin(), starts.end(), end)[-1]);
  std::sort(last.begin(), last.end());
  last.erase(std::unique(last.begin(), last.end()), last.end());
  return last;
}

std::vector<uint64_t> pack(const std::vector<Interval>& intervals) {
  const std::vector<uint64_t> starts = last_starts(intervals);
  std::vector<uint64_t> offsets(intervals.size());
  const auto moment = [&](uint64_t time) {
    return std::lower_bound(starts.begin(), starts.end(), time) - starts.begin();
  };
  std::vector<size_t> order(intervals.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return std::get<2>(intervals[a]) > std::get<2>(intervals[b]);
  });
  Occupancy occupancy(starts.size());
  std::vector<Span> moments;
  for (const auto& [start, end, size] : intervals) {
    moments.emplace_back(moment(start), moment(end));
    occupancy.announce(moments.back().first, moments.back().second);
  }
  std::vector<Interval> queue;  // in moments, and in the order of placing
  for (const size_t index : order)
    queue.emplace_back(moments[index].first, moments[index].second, std::get<2>(intervals[index]));
  queue.resize(order.size() + 2);  // so that there is always something to look ahead to
  for (size_t at = 0; at < order.size(); ++at) {
    occupancy.prefetch(queue[at + 2], false);
    occupancy.prefetch(queue[at + 1], true);
    if (const auto [from, to, size] = queue[at]; size)
      offsets[order[at]] = occupancy.place(from, to, size);
  }
  return offsets;
}

}  // namespace

void bind_packing(nb::module_& m) { m.def("pack", pack); }

}  // namespace devmem
