// Joins a stopped recorder's events into the buffers and steps of profiler/trace.py.
#include <unordered_map>

#include "bind/rows.hpp"
#include "ledger/recorder.hpp"

namespace devmem {
namespace {

// Asks Python once for each key, so that equal answers are one object.
class Answers {
 public:
  template <typename Ask>
  const nb::tuple& get(uint64_t key, Ask ask) {
    const auto at = known_.find(key);
    return at != known_.end() ? at->second : known_.emplace(key, ask()).first->second;
  }

 private:
  std::unordered_map<uint64_t, nb::tuple> known_;
};

struct Life {
  const MemoryEvent* allocation;
  uint64_t end = 0;
  std::vector<const UseEvent*> uses = {};
};

}  // namespace

nb::tuple build_trace(const Recorder& recorder, Device device, nb::handle step_type,
                      nb::handle use_type, nb::handle buffer_type, nb::handle describe_step,
                      nb::handle describe_origin) {
  uint64_t base = UINT64_MAX, last = 0;
  const auto span = [&](uint64_t tick) {
    base = std::min(base, tick);
    last = std::max(last, tick);
  };
  std::vector<const OpEvent*> ops;
  for (const OpEvent& op : recorder.ops.events) {
    if (!op.first_tick) continue;  // it was under way when the session began
    ops.push_back(&op);
    span(op.first_tick);
    span(op.last_tick);
  }
  std::stable_sort(ops.begin(), ops.end(), [](const OpEvent* a, const OpEvent* b) {
    return a->first_tick < b->first_tick;
  });

  std::vector<Life> lives;  // by block serial, which only rises
  const auto life_of = [&](uint64_t block) {
    const auto at = std::partition_point(lives.begin(), lives.end(), [&](const Life& life) {
      return life.allocation->block < block;
    });
    return at != lives.end() && at->allocation->block == block ? &*at : nullptr;
  };
  for (const MemoryEvent& event : recorder.memory.events) {
    if (event.device != device) continue;
    span(event.tick);
    if (!event.freed)
      lives.push_back({&event});
    else if (Life* life = life_of(event.block))
      life->end = event.tick;
  }
  for (const UseEvent& use : recorder.uses) {
    span(use.tick);
    if (Life* life = life_of(use.block)) life->uses.push_back(&use);
  }
  base = std::min(base, last);
  const uint64_t length = last - base + 1;

  nb::list steps, buffers;
  Answers kinds, origins;
  std::unordered_map<uint64_t, int64_t> positions(ops.size());
  for (const OpEvent* op : ops) {
    const nb::tuple& kind = kinds.get(uint64_t{op->variant} << 32 | op->stack,
                                      [&] { return describe_step(op->variant, op->stack); });
    positions[op->serial] = steps.size();
    steps.append(make_row(step_type, kind[0], kind[1], kind[2], op->first_tick - base,
                          op->last_tick - base, kind[3], kind[4], kind[5], kind[6], op->thread));
  }
  const auto step_of = [&](uint64_t serial) {
    const auto at = positions.find(serial);
    return at == positions.end() ? -1 : at->second;
  };
  for (const auto& [event, end, uses] : lives) {
    const Origin& from = event->origin;
    const nb::tuple& origin = origins.get(
        from.hash(), [&] { return describe_origin(from.site, from.op, to_python(from.shape)); });
    nb::list rows;
    for (const UseEvent* use : uses)
      rows.append(make_row(use_type, use->tick - base, step_of(use->op_serial), use->flags,
                           use->stream == kAnyStream ? nb::none() : nb::cast(use->stream)));
    buffers.append(make_row(buffer_type, event->bytes, event->tick - base,
                            end ? end - base : length, step_of(event->op_serial), nb::tuple(rows),
                            origin[0], origin[1], origin[2]));
  }
  return nb::make_tuple(nb::tuple(buffers), nb::tuple(steps), length);
}

}  // namespace devmem
