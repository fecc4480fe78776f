// Blocks inside blocks: the arrays that a program carves from a slab, and the tensors in a graph's
// pool. Their memory must not count twice. The ledger's lock is held throughout.
#include "ledger/ledger.hpp"

namespace devmem {

Block* Ledger::outer_at(uint64_t address) const {
  auto above = outers_.upper_bound(address);
  if (above == outers_.begin()) return nullptr;
  Block* const below = (--above)->second;
  return address - below->address < below->size.bytes ? below : nullptr;
}

// A pool's segment is booked only once its tensors are there, and then takes their place.
[[gnu::noinline]] void Ledger::begin_outer(Block& outer) {
  if ((outer.outer = outer_at(outer.address))) return;
  outers_[outer.address] = &outer;
  if (outer.source != Source::pool) return;
  for (Block* block = outer.older; block; block = block->older) {
    const bool inside = block->device && block->address - outer.address < outer.size.bytes;
    if (!inside || block->outer) continue;
    block->outer = &outer;
    stats_[block->device].current -= block->size.bytes;
    for (Window* window : windows_)
      if (window->owns(*block) && window->covers(*block)) window->stop_counting(*block, false);
  }
}

// False if a block inside still holds the memory. A workspace that a library caches does not, since
// the test cannot free it.
[[gnu::noinline]] bool Ledger::end_outer(Block& outer) {
  outer.released = true;
  std::vector<Block*> cached;
  for (Block* block = newest_; block; block = block->older) {
    if (block->outer != &outer) continue;
    if (block->purpose != Purpose::cache) return false;
    cached.push_back(block);
  }
  for (Block* block : cached) {
    for (Window* window : windows_) window->remove(*block, false);
    block->outer = nullptr;
    block->charged = false;
    stats_[block->device].current += block->size.bytes;
  }
  if (!outer.outer) outers_.erase(outer.address);
  return true;
}

}  // namespace devmem
