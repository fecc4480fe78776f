#include "emulation/launcher.hpp"

#include <setjmp.h>
#include <time.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cfenv>
#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "emulation/faults.hpp"
#include "emulation/scheduler.hpp"
#include "emulation/scratch.hpp"

namespace devmem::emulation {
namespace {

constexpr double kSecondsBetweenChecks = 0.02;
constexpr uint32_t kFuel = 1 << 14;
constexpr uint32_t kThreadsBetweenCheckIns = 2048;
constexpr size_t kMostOutputBytes = 8 << 20;  // a card's buffer is bounded too

double seconds_on(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// All that a launch owns. It lies outside the frames that `abandon` jumps over.
struct Run {
  const Request& request;
  Scratch& scratch;
  Launch launch{};
  std::unique_ptr<Scheduler> scheduler;  // none for a plain kernel
  Outcome outcome;
  sigjmp_buf escape;
  FaultCatcher catcher;
  std::fenv_t host_environment;
  char error[1024] = "";
  double next_check = 0;
  // CPU time is only read at a check, so each span starts at the first check inside it.
  uint64_t block_number = 0, timed_block = UINT64_MAX;
  double launch_start = -1, block_start = 0;
};

// Each thread has its own, so the child of a fork does not inherit another thread's launch.
thread_local Run* current = nullptr;

void on_bad_address(uintptr_t address, bool address_is_known) {
  if (!address_is_known) abandon("it accessed an illegal address");
  if (current->scratch.in_shared_window(address)) {
    const auto offset = address - reinterpret_cast<uintptr_t>(current->launch.shared);
    abandon("it accessed an illegal address, at offset %d of shared memory", int32_t(offset));
  }
  abandon("it accessed the illegal address 0x%" PRIxPTR, address);
}

void enter_kernel_state(Run& run) {
  // A library that was built with -ffast-math may have told the CPU to flush subnormal numbers.
  std::fegetenv(&run.host_environment);
  std::fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
  constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  if (run.request.shape->cpu_flushes) _mm_setcsr(_mm_getcsr() | kFlushResults | kFlushOperands);
#endif
  run.catcher.arm(on_bad_address);
}

void leave_kernel_state(Run& run) {
  run.catcher.disarm();
  std::fesetenv(&run.host_environment);
}

void check_time(Run& run) {
  const double now = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  if (run.launch_start < 0) run.launch_start = now;
  if (run.timed_block != run.block_number) run.block_start = now;
  run.timed_block = run.block_number;
  if (now - run.block_start > run.request.block_seconds) {
    const bool polling = run.scheduler && run.scheduler->polling();
    abandon("it did not end within the time limit of %g s for one block%s",
            run.request.block_seconds,
            polling ? ". It seems to wait for a store, which cannot come from the host or from a "
                      "later block: the emulator runs one block at a time"
                    : "");
  }
  if (now - run.launch_start > run.request.launch_seconds)
    abandon("it did not end within the time limit of %g s for all blocks",
            run.request.launch_seconds);
}

void run_blocks(Run& run) {
  Launch& launch = run.launch;
  Dim3& index = launch.block_index;
  uint32_t threads = 0;
  for (index.z = 0; index.z < launch.grid.z; ++index.z) {
    for (index.y = 0; index.y < launch.grid.y; ++index.y) {
      for (index.x = 0; index.x < launch.grid.x; ++index.x, ++run.block_number) {
        if (run.scheduler)
          run.scheduler->run_block();
        else
          reinterpret_cast<PlainKernel>(run.request.code)(&launch);
        if ((threads += launch.block.count()) < kThreadsBetweenCheckIns) continue;
        threads = 0;
        check_in();
      }
    }
  }
}

__attribute__((noinline)) void run_until_abandoned(Run& run) {
  if (!sigsetjmp(run.escape, 0)) run_blocks(run);
}

void prepare(Run& run) {
  const Request& request = run.request;
  const KernelShape& shape = *request.shape;
  const size_t shared_bytes = size_t{shape.static_shared_size} + request.dynamic_shared_size;
  if (shared_bytes > Scratch::kMostSharedBytes)
    throw std::invalid_argument("it needs more shared memory than any card has");
  if (request.arguments.size() != shape.parameter_count)
    throw std::invalid_argument("it takes " + std::to_string(shape.parameter_count) +
                                " arguments, but got " + std::to_string(request.arguments.size()));
  Launch& launch = run.launch;
  launch = {request.grid, request.block, {}, request.dynamic_shared_size, shape.static_shared_size};
  launch.fuel = kFuel;
  launch.data = request.data;
  const size_t threads_at_once = shape.thread_size ? request.block.count() : 1;
  run.scratch.lend(launch, shared_bytes, threads_at_once * shape.local_size);
  for (uint32_t index = 0; index < shape.parameter_count; ++index) {
    const auto [offset, size] = shape.parameters()[index];
    if (request.arguments[index].size() != size)
      throw std::invalid_argument("argument " + std::to_string(index + 1) + " must have " +
                                  std::to_string(size) + " bytes");
    std::memcpy(launch.parameters + offset, request.arguments[index].data(), size);
  }
  if (shape.thread_size) {
    const auto kernel = reinterpret_cast<SteppedKernel>(request.code);
    run.scheduler = std::make_unique<Scheduler>(kernel, shape.thread_size, launch);
  }
}

}  // namespace

Outcome launch(const Request& request) {
  if (current) throw std::runtime_error("a kernel cannot be launched while another one runs");
  static Scratch* const scratch = new Scratch;  // never freed: a daemon thread may outlive `exit`
  Run run{request, *scratch};
  prepare(run);
  run.next_check = seconds_on(CLOCK_MONOTONIC) + kSecondsBetweenChecks;
  current = &run;
  enter_kernel_state(run);
  run_until_abandoned(run);
  leave_kernel_state(run);
  current = nullptr;
  if (run.error[0]) {
    const auto [x, y, z] = run.launch.block_index;
    run.outcome.error = "in block (" + std::to_string(x) + ", " + std::to_string(y) + ", " +
                        std::to_string(z) + "): " + run.error;
  } else if (run.scratch.wrote_past_shared()) {
    run.outcome.error = "as it wrote to more shared memory than its launch asked for";
  }
  return std::move(run.outcome);
}

void abandon(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(current->error, sizeof current->error, format, arguments);
  va_end(arguments);
  siglongjmp(current->escape, 1);
}

void check_in() {
  Run& run = *current;
  if (seconds_on(CLOCK_MONOTONIC) < run.next_check) return;
  leave_kernel_state(run);
  run.outcome.interrupted = !run.request.may_go_on();
  enter_kernel_state(run);
  if (run.outcome.interrupted) siglongjmp(run.escape, 1);
  check_time(run);
  run.next_check = seconds_on(CLOCK_MONOTONIC) + kSecondsBetweenChecks;
}

void print(std::string_view text) {
  std::string& output = current->outcome.output;
  output += text.substr(0, kMostOutputBytes - output.size());
}

}  // namespace devmem::emulation
