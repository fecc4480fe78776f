// Every chain of callers that has been seen. Chains that begin alike share that part.
#pragma once

#include <unordered_map>

#include "ledger/records.hpp"

namespace devmem {

class CallTree {
 public:
  // The chain in which `callers` have reached `site`, and it has made a call.
  StackId extend(StackId callers, SiteId site) {
    const Node& node = nodes_[callers];
    return node.last_site == site ? node.last_result : look_up(callers, site);
  }

  std::vector<SiteId> sites(StackId id) const;  // innermost first

 private:
  // About 60 bytes each. Past this many, a new chain loses its outer callers.
  static constexpr size_t kMaxLinks = 1 << 21;

  struct Node {
    StackId callers = 0;
    SiteId site = 0;
    SiteId last_site = 0;  // the latest call of `extend` on this chain
    StackId last_result = 0;
  };

  StackId look_up(StackId callers, SiteId site);
  StackId folded(StackId callers, SiteId site) const;

  std::vector<Node> nodes_{Node{}};
  std::unordered_map<uint64_t, StackId> links_;  // by the two arguments of `extend`
};

}  // namespace devmem
