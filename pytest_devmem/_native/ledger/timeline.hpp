// Live bytes by site over a window's events, which are its allocations and frees.
#pragma once

#include <unordered_map>
#include <utility>

#include "ledger/records.hpp"

namespace devmem {

// Cuts the events into equal stretches, and keeps the first fullest moment of each. When there
// are too many, neighbours are joined, so the window's peak is always among the points.
class Timeline {
 public:
  struct Point {
    uint64_t event, bytes;
    SiteId site;  // of the event's block; in a longer stretch, the one that changed the most
    NameId op;
    bool freed;
    std::vector<std::pair<SiteId, uint64_t>> by_site;
  };

  // `live` is the window's live bytes after the event.
  void add(const Block& block, bool freed, uint64_t live);
  std::vector<Point> points() const;
  uint64_t events() const { return events_; }

 private:
  static constexpr size_t kPoints = 96;

  // Copying every site's bytes at each new high would be slow. Instead, a site saves its own
  // bytes when it first changes after the latest point.
  struct Share {
    uint64_t live = 0, saved = 0;
    uint64_t saved_for = 0;  // the event of that point
    NameId op = 0;           // of its latest block
  };

  void fill(Point& latest) const;
  void start_stretch();
  void name_the_change(Point& point, const Point& before) const;

  std::vector<Point> points_;
  std::unordered_map<SiteId, Share> shares_;
  uint64_t events_ = 0, stride_ = 1, left_ = 0;
};

}  // namespace devmem
