// Blocks by address, for allocators whose free call brings only a pointer.
#pragma once

#include <utility>

#include "ledger/records.hpp"

namespace devmem {

// Open addressing with linear probing. std::unordered_map would allocate on every insert.
class AddressMap {
 public:
  // Returns the block that had the address before, if any.
  Block* insert(Block* block) {
    if (2 * count_ > mask_) grow();
    Slot& slot = slots_[probe(block->address)];
    count_ += !slot.block;
    slot.address = block->address;
    return std::exchange(slot.block, block);
  }

  Block* find(uint64_t address) const { return slots_[probe(address)].block; }

  Block* remove(uint64_t address) {
    size_t hole = probe(address);
    Block* const block = slots_[hole].block;
    if (!block) return nullptr;
    // Pull later entries back, so that no probe ends early at the hole.
    for (size_t at = (hole + 1) & mask_; slots_[at].block; at = (at + 1) & mask_) {
      if (((at - home(slots_[at].address)) & mask_) >= ((at - hole) & mask_)) {
        slots_[hole] = slots_[at];
        hole = at;
      }
    }
    slots_[hole] = {};
    count_--;
    return block;
  }

 private:
  struct Slot {
    uint64_t address = 0;
    Block* block = nullptr;
  };

  size_t home(uint64_t address) const { return mix(0, address >> 4) & mask_; }

  size_t probe(uint64_t address) const {
    size_t at = home(address);
    while (slots_[at].block && slots_[at].address != address) at = (at + 1) & mask_;
    return at;
  }

  [[gnu::noinline]] void grow() {
    std::vector<Slot> old(slots_.size() * 2);
    old.swap(slots_);
    mask_ = slots_.size() - 1;
    for (const Slot& slot : old)
      if (slot.block) slots_[probe(slot.address)] = slot;
  }

  size_t count_ = 0, mask_ = 1023;
  std::vector<Slot> slots_ = std::vector<Slot>(1024);
};

}  // namespace devmem
