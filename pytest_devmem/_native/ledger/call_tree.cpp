#include "ledger/call_tree.hpp"

#include <unordered_set>

namespace devmem {

std::vector<SiteId> CallTree::sites(StackId id) const {
  std::vector<SiteId> sites;
  for (; id; id = nodes_.at(id).callers) sites.push_back(nodes_.at(id).site);
  return sites;
}

[[gnu::noinline]] StackId CallTree::look_up(StackId callers, SiteId site) {
  const uint64_t key = uint64_t{callers} << 32 | site;
  auto at = links_.find(key);
  if (at == links_.end()) {
    if (links_.size() == kMaxLinks) return 0;
    StackId id = folded(callers, site);
    if (!id) {
      id = static_cast<StackId>(nodes_.size());
      nodes_.push_back({callers, site});
    }
    at = links_.emplace(key, id).first;
  }
  nodes_[callers].last_site = site;
  return nodes_[callers].last_result = at->second;
}

// Recursion would give a chain for each depth, or for each path through a tree. So a site that is
// in the chain already takes it back to that place, provided that no site is lost on the way.
// Without that proviso, a decorator that wraps two functions would hide the calls between them.
// Returns 0 if the chain has to grow.
StackId CallTree::folded(StackId callers, SiteId site) const {
  std::unordered_set<SiteId> lost;
  StackId earlier = callers;
  for (; earlier && nodes_[earlier].site != site; earlier = nodes_[earlier].callers)
    lost.insert(nodes_[earlier].site);
  for (StackId kept = earlier; kept; kept = nodes_[kept].callers) lost.erase(nodes_[kept].site);
  return lost.empty() ? earlier : 0;
}

}  // namespace devmem
