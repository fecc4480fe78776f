#include "attribution/modules.hpp"

#include <unordered_map>

#include "bind/bindings.hpp"

namespace devmem {
namespace {

// A frame's layout is private, and differs between versions. So it is learnt from a frame whose
// contents are known. The public way to a frame's variables would keep them alive.
constexpr size_t kLongestHeader = 20;
size_t previous_word, code_word, first_local_word;

const void* call_code = nullptr;  // that of `Module.__call__`
PyObject* introduce = nullptr;

struct Known {
  ModuleId id;
  bool was_used;
};
auto& known = *new std::unordered_map<const void*, Known>;
auto& used = *new std::vector<const void*>;

// From Python 3.14, a reference may carry flags in its lowest bits.
const void* word_of(const void* frame, size_t index) {
  return reinterpret_cast<const void*>(static_cast<const uintptr_t*>(frame)[index] & ~uintptr_t{3});
}

bool find_word(const void* frame, const void* value, size_t& index) {
  for (index = 0; index < kLongestHeader; index++)
    if (word_of(frame, index) == value) return true;
  return false;
}

bool learn_frames(uintptr_t caller, nb::handle code, nb::handle first_local) {
  const void* frame = frame_identity(PyThreadState_Get());
  return find_word(frame, reinterpret_cast<const void*>(caller), previous_word) &&
         find_word(frame, code.ptr(), code_word) &&
         find_word(frame, first_local.ptr(), first_local_word);
}

const void* next_call(const void* frame) {
  while (frame && word_of(frame, code_word) != call_code) frame = word_of(frame, previous_word);
  return frame;
}

[[gnu::noinline]] void introduce_callers(Thread& thread, const void* frame) {
  const nb::error_scope pending;
  const bool was_describing = std::exchange(thread.describing, true);
  try {
    nb::list modules;
    for (; frame; frame = next_call(word_of(frame, previous_word)))
      if (const void* module = word_of(frame, first_local_word))
        modules.append(nb::handle(static_cast<const PyObject*>(module)));
    nb::handle(introduce).operator()(modules);
  } catch (nb::python_error& failure) {
    failure.discard_as_unraisable(introduce);
  }
  thread.describing = was_describing;
}

std::vector<ModuleId> take_used() {
  std::vector<ModuleId> ids;
  for (const void* module : std::exchange(used, {}))
    if (const auto at = known.find(module);
        at != known.end() && std::exchange(at->second.was_used, false))
      ids.push_back(at->second.id);
  return ids;
}

}  // namespace

ModuleId current_module(Thread& thread) {
  const void* frame = call_code ? next_call(frame_identity(PyThreadState_Get())) : nullptr;
  const void* module = frame ? word_of(frame, first_local_word) : nullptr;
  if (!module) return 0;
  if (!known.count(module)) introduce_callers(thread, frame);
  const auto at = known.find(module);
  if (at == known.end()) return 0;
  if (!std::exchange(at->second.was_used, true)) used.push_back(module);
  return at->second.id;
}

void bind_modules(nb::module_& m) {
  m.def("frame_identity",
        [] { return reinterpret_cast<uintptr_t>(frame_identity(PyThreadState_Get())); });
  m.def("learn_frames", learn_frames);
  m.def("follow_modules", [](nb::handle code, nb::handle on_unknown) {
    call_code = code.inc_ref().ptr();
    introduce = on_unknown.inc_ref().ptr();
  });
  m.def("know_module", [](uintptr_t address, ModuleId id) {
    const auto* module = reinterpret_cast<const void*>(address);
    if (id)
      known[module] = {id, false};
    else
      known.erase(module);
    if (used.size() > 2 * known.size() + 1024) take_used();  // Most of those have died.
  });
  m.def("take_used_modules", take_used);
  m.def("wants_stacks", [] { return ledger.wants_stacks(); });
  m.def("set_module", [](uint64_t address, ModuleId id) { ledger.set_module(address, id); });
  m.def("module_of", [](uint64_t address) { return ledger.module_of(address); });
}

}  // namespace devmem
