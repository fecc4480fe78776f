// The ledger, the tree of callers and the BFC without Python, for the sanitizers.
// tools/sanitize builds and runs it.
#include <cassert>
#include <cstdio>
#include <random>
#include <set>

#include "ledger/call_tree.hpp"
#include "ledger/ledger.hpp"
#include "pool/bfc.hpp"

using namespace devmem;

constexpr int kThreads = 16, kRounds = 5000;

void allocate_and_free(int thread) {
  std::mt19937 random(thread);
  Op op;
  ledger.enrol(op);
  std::vector<uint64_t> live;
  for (uint64_t round = 1; round <= kRounds; round++) {
    live.push_back(uint64_t(thread) << 32 | round << 4);
    Request request{live.back(), Amount::exactly(16), Device(thread % 3)};
    request.origin.site = 1 + round % 7;
    request.requester = {request.origin.site * kThreads + thread, uint32_t(thread)};
    ledger.allocate_keyed(request, &op);
    // Every so often the op ends, and the next has another name.
    if (round % 50 == 0) {
      ledger.finish(op);
      const std::lock_guard guard(ledger.lock);
      op.name = random() % 300;
    }
    ledger.use(live.back(), {0, 0, ledger.tick(), 0, kRead});
    if (random() % 2) continue;
    std::swap(live[random() % live.size()], live.back());
    ledger.set_collecting(round % 5 == 0);
    ledger.release_keyed(live.back(), &op);
    live.pop_back();
  }
  for (const uint64_t address : live) ledger.release_keyed(address, nullptr);
  ledger.withdraw(op);
}

// The blocks of the peak kept their own callers, and the timeline's sites add up at every point.
void check_peak(const Usage& usage) {
  assert(usage.at_peak.size() * 16 == usage.level.peak().bytes);
  for (const Held& block : usage.at_peak)
    assert(block.requester.callers == block.origin.site * kThreads + block.requester.native_id);
  uint64_t highest = 0;
  for (const Timeline::Point& point : usage.timeline.points()) {
    uint64_t bytes = 0;
    for (const auto& share : point.by_site) bytes += share.second;
    assert(bytes == point.bytes);
    highest = std::max(highest, bytes);
  }
  assert(highest == usage.level.peak().bytes);
}

void stress_ledger() {
  Window whole;
  whole.with_curve = true;
  ledger.open(whole);
  std::atomic<int> running{kThreads};
  std::vector<std::thread> threads;
  for (int n = 0; n < kThreads; n++)
    threads.emplace_back([&, n] { allocate_and_free(n), running--; });
  while (running) {
    Window window;
    window.with_curve = window.with_stacks = true;
    Recorder recorder(~0ull, 64, false);
    ledger.open(window);
    ledger.attach(recorder);
    assert(ledger.wants_stacks());
    std::this_thread::yield();
    ledger.detach(recorder);
    ledger.close(window);
    assert(!ledger.wants_stacks());
    for (const Usage& usage : window.devices) check_peak(usage);
  }
  for (std::thread& thread : threads) thread.join();
  ledger.close(whole);
  uint64_t allocations = 0, by_ops = 0;
  for (const Usage& usage : whole.devices) {
    assert(!usage.level.live());
    check_peak(usage);
    allocations += usage.allocations;
    for (const auto& op : usage.ops) by_ops += op.second.allocated;
  }
  assert(allocations == kThreads * kRounds && by_ops == 16 * allocations);
}

// Follows a program that calls and returns at random, and gives the highest chain number.
StackId run_program(CallTree& tree, SiteId lines) {
  std::mt19937 random(lines);
  std::vector<SiteId> running;
  std::vector<StackId> chains{0};
  StackId highest = 0;
  for (int step = 0; step < 5000; step++) {
    if (running.size() == 40 || (!running.empty() && random() % 2)) {
      running.pop_back();
      chains.pop_back();
      continue;
    }
    running.push_back(1 + random() % lines);
    chains.push_back(tree.extend(chains.back(), running.back()));
    highest = std::max(highest, chains.back());

    // Recursion may be folded, but no line is lost and no call is made up.
    const std::vector<SiteId> chain = tree.sites(chains.back());
    assert(chain.front() == running.back() && chain.back() == running.front());
    assert(std::set(chain.begin(), chain.end()) == std::set(running.begin(), running.end()));
    for (size_t i = 1; i < chain.size(); i++) {
      const SiteId call[] = {chain[i], chain[i - 1]};
      assert(std::search(running.begin(), running.end(), call, call + 2) != running.end());
    }
  }
  return highest;
}

void stress_call_tree() {
  for (const SiteId lines : {1, 2, 5, 1000}) {
    CallTree tree;
    const StackId first = run_program(tree, lines);
    assert(run_program(tree, lines) == first);  // The same stacks take no more room.
    assert(lines > 1 || first == 1);
  }
}

void stress_bfc() {
  std::mt19937_64 random(1);
  Bfc bfc(std::make_shared<AddressSpace>(200 << 20), {256 << 20, true, true, 0});
  std::vector<ChunkId> live;
  for (int step = 0; step < 200'000; step++) {
    if (live.empty() || random() % 100 < 52) {
      const uint64_t size = 1 + random() % (uint64_t{256} << random() % 14);
      if (const ChunkId id = bfc.allocate(size))
        live.push_back(id);
      else if (step % 100 == 0)
        assert(!bfc.explain(size).empty());
    } else {
      std::swap(live[random() % live.size()], live.back());
      bfc.pool.give_back(live.back());
      live.pop_back();
    }
    if (step % 5000 == 0) assert(bfc.pool.check().empty());
  }
}

int main() {
  stress_ledger();
  stress_call_tree();
  stress_bfc();
  std::puts("native stress: ok");
}
