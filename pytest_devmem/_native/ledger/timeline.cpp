#include "ledger/timeline.hpp"

namespace devmem {

[[gnu::noinline]] void Timeline::add(const Block& block, bool freed, uint64_t live) {
  if (!left_) start_stretch();
  left_--;
  events_++;
  Point& latest = points_.back();
  Share& share = shares_[block.origin.site];
  if (share.saved_for != latest.event) share = {share.live, share.live, latest.event};
  share.live += freed ? -block.size.bytes : block.size.bytes;
  if (!latest.event || live > latest.bytes)
    latest = {events_, live, block.origin.site, block.origin.op, freed, {}};
}

std::vector<Timeline::Point> Timeline::points() const {
  std::vector<Point> points = points_;
  if (!points.empty()) fill(points.back());
  return points;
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
