#include "ledger/recorder.hpp"

namespace devmem {

MemoryEvent Recorder::event(const Block& block, uint64_t tick, bool freed) const {
  return {now_ns(),
          tick,
          block.serial,
          block.op_serial,
          block.address,
          block.size.bytes,
          live_[block.device],
          block.device,
          freed,
          block.origin};
}

[[gnu::noinline]] void Recorder::add(const Block& block, uint64_t tick) {
  if (!follows(block)) return;
  live_[block.device] += block.size.bytes;
  extents_[block.address] = {block.size.bytes, block.serial};
  const MemoryEvent allocation = event(block, tick, false);
  memory.add(allocation, cap_);
  MemoryEvent& peak = peaks[block.device];
  if (allocation.live > peak.live) peak = allocation;
}

[[gnu::noinline]] void Recorder::remove(const Block& block, uint64_t tick) {
  if (block.serial < first_block || !follows(block)) return;
  const auto at = extents_.find(block.address);
  if (at != extents_.end() && at->second.block == block.serial) extents_.erase(at);
  live_[block.device] -= block.size.bytes;
  memory.add(event(block, tick, true), cap_);
}

bool Recorder::use(uint64_t address, UseEvent event) {
  auto at = extents_.upper_bound(address);
  if (at == extents_.begin()) return false;
  --at;
  if (address - at->first >= at->second.bytes) return false;
  event.block = at->second.block;
  if (!event.flags) return true;
  if (thinned() || uses.size() >= 3 * cap_) {
    uses_dropped_ = true;  // a partial list of uses would mislead
    uses.clear();
  } else {
    uses.push_back(event);
  }
  return true;
}

uint32_t Recorder::variant_of(const Op& op) {
  const uint64_t place =
      mix(mix(mix(mix(op.name, uint64_t{op.site} << 32), op.region), op.device), op.eager);
  uint64_t key = mix(place, op.signature.output.hash());
  for (int i = 0; i < op.signature.count; i++) key = mix(key, op.signature.inputs[i].hash());
  if (const auto at = variant_index_.find(key); at != variant_index_.end()) return at->second;
  // Past the cap, new shapes share one variant per site.
  const bool full = variants.size() >= kMaxVariants;
  const auto [at, fresh] = variant_index_.try_emplace(full ? place : key, variants.size());
  if (fresh)
    variants.push_back({op.name,
                        op.site,
                        op.region,
                        op.device,
                        op.eager,
                        op.composite,
                        full ? Signature{} : op.signature,
                        {}});
  return at->second;
}

void Recorder::add(const Op& op) {
  if (!wants(op.device)) return;
  const uint32_t index = variant_of(op);
  Variant& variant = variants[index];
  variant.totals.add_call(op);
  for (const OpUsage& usage : op.usage)
    if (usage.device == op.device || op.category == Category::transfer)
      variant.totals.add_usage(usage);
  const int64_t time = std::max<int64_t>(0, op.end - op.start - op.in_callbacks);
  variant.time += time;
  variant.min_time = std::min(variant.min_time, time);
  variant.stall += op.stall;
  ops.add({op.start, op.end, op.first_tick, op.last_tick, op.serial, index, op.thread, op.stack},
          cap_);
  if (device_timing_ && op.device) timed.emplace_back(op.serial, index);
}

}  // namespace devmem
