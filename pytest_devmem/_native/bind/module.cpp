#include "attribution/sites.hpp"
#include "bind/bindings.hpp"

NB_MODULE(_native, m) {
  using namespace devmem;
  nb::set_leak_warnings(false);  // the allocators are immortal on purpose
  init_sites();
  bind_bfc(m);
  bind_attribution(m);
  bind_ledger(m);
  bind_windows(m);
  bind_recorder(m);
  bind_op_hooks(m);
  bind_host_memory(m);
  bind_native_memory(m);
  bind_cupy_allocator(m);
  bind_torch_allocator(m);
  bind_torch_calls(m);
  bind_modules(m);
  bind_trampolines(m);
  bind_packing(m);
  bind_patching(m);
  bind_emulation(m);
  bind_file_changes(m);
  bind_torch_ops(m);
  bind_card(m);
}
