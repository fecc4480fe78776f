#include "ledger/timeline.hpp"

#include <algorithm>
#include <map>

namespace devmem {

[[gnu::noinline]] void Timeline::add(const Block& block, bool freed, uint64_t live) {
  if (!left_) start_stretch();
  left_--;
  events_++;
  Point& latest = points_.back();
  Share& share = shares_[block.origin.site];
  if (share.saved_for != latest.event) share = {share.live, share.live, latest.event};
  share.op = block.origin.op;
  share.live += freed ? -block.size.bytes : block.size.bytes;
  if (!latest.event || live > latest.bytes)
    latest = {events_, live, block.origin.site, block.origin.op, freed, {}};
}

std::vector<Timeline::Point> Timeline::points() const {
  std::vector<Point> points = points_;
  if (!points.empty()) fill(points.back());
  const Point start{};
  for (size_t i = 0; stride_ > 1 && i < points.size(); i++)
    name_the_change(points[i], i ? points[i - 1] : start);
  return points;
}

// A stretch's fullest event can be a tiny block on top of the large one that made the rise.
void Timeline::name_the_change(Point& point, const Point& before) const {
  if (point.bytes == before.bytes) return;
  const bool fell = point.bytes < before.bytes;
  std::map<SiteId, int64_t> changes;
  for (const auto& [site, bytes] : (fell ? before : point).by_site) changes[site] += bytes;
  for (const auto& [site, bytes] : (fell ? point : before).by_site) changes[site] -= bytes;
  const auto by_size = [](const auto& a, const auto& b) { return a.second < b.second; };
  const auto most = std::max_element(changes.begin(), changes.end(), by_size);
  if (most == changes.end()) return;
  point.site = most->first;
  point.op = shares_.at(most->first).op;
  point.freed = fell;
}

void Timeline::fill(Point& latest) const {
  for (const auto& [site, share] : shares_)
    if (const uint64_t bytes = share.saved_for == latest.event ? share.saved : share.live)
      latest.by_site.emplace_back(site, bytes);
}

void Timeline::start_stretch() {
  if (!points_.empty()) fill(points_.back());
  if (points_.size() == kPoints) {
    std::vector<Point> joined;
    for (size_t i = 0; i < kPoints; i += 2)
      joined.push_back(std::move(points_[i + (points_[i + 1].bytes > points_[i].bytes)]));
    points_ = std::move(joined);
    stride_ *= 2;
  }
  points_.push_back({});
  left_ = stride_;
}

}  // namespace devmem
