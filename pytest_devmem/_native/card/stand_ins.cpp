#include "card/stand_ins.hpp"

#include <fnmatch.h>

#include <array>
#include <cstdarg>
#include <cstring>
#include <deque>
#include <unordered_map>
#include <utility>

#include "card/torch_ops.hpp"
#include "compat.hpp"

namespace devmem {
namespace {

using Word = intptr_t;
using Kind = StandIn::Kind;
constexpr size_t kMaxEntries = 1536, kMaxArguments = 28;

struct Rule {
  std::string pattern;
  StandIn stand_in;
};

struct Entry {
  const char* name;
  const StandIn* stand_in;
};

// Never destroyed: PyTorch still calls in while the process exits.
struct Tables {
  std::mutex mutex;
  std::deque<Rule> rules;
  std::unordered_map<std::string, void*> chosen;
  Entry entries[kMaxEntries];
  size_t entry_count = 0;
}& tables = *new Tables;

PyObject* deferred = nullptr;  // under the GIL

PyObject* call_with_words(const StandIn& stand_in, Word first, va_list rest) {
  PyObject* args[kMaxArguments];
  const size_t count = std::min(stand_in.data.size(), kMaxArguments);
  bool complete = true;
  for (size_t i = 0; i < count; i++) {
    const Word word = i ? va_arg(rest, Word) : first;
    args[i] = PyLong_FromSsize_t(stand_in.data[i] == 'i' ? static_cast<int>(word) : word);
    complete &= !!args[i];
  }
  PyObject* result =
      complete ? PyObject_Vectorcall(stand_in.function, args, count, nullptr) : nullptr;
  for (size_t i = 0; i < count; i++) Py_XDECREF(args[i]);
  return result;
}

Word call_python(const Entry& entry, Word first, va_list rest) {
  if (!Py_IsInitialized() || Py_IsFinalizing()) return 0;
  const PyGILState_STATE state = PyGILState_Ensure();
  // Destructors call in while an exception is on its way up.
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const StandIn& stand_in = *entry.stand_in;
  PyObject* result = stand_in.kind == Kind::unsimulated
                         ? PyObject_CallFunction(stand_in.function, "s", entry.name)
                         : call_with_words(stand_in, first, rest);
  Word status = result && result != Py_None ? PyLong_AsSsize_t(result) : 0;
  Py_XDECREF(result);
  if (PyErr_Occurred()) {
    defer_error();
    status = kFailure;
  }
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  return status;
}

void write_result(const StandIn& stand_in, Word first, va_list rest) {
  Word target = first;
  for (Word i = 0; i < stand_in.value; i++) target = va_arg(rest, Word);
  if (!target) return;
  if (stand_in.kind == Kind::handle)
    *reinterpret_cast<uint64_t*>(target) = new_handle();
  else
    std::memcpy(reinterpret_cast<void*>(target), stand_in.data.data(), stand_in.data.size());
}

[[gnu::noinline]] Word enter(size_t index, Word first, va_list rest) {
  const Entry& entry = tables.entries[index];
  const Kind kind = entry.stand_in->kind;
  if (kind != Kind::write && kind != Kind::handle) return call_python(entry, first, rest);
  write_result(*entry.stand_in, first, rest);
  return 0;
}

// Integers and pointers reach a variadic function just as they reach any other.
template <size_t I>
Word entry_point(Word first, ...) {
  va_list rest;
  va_start(rest, first);
  const Word status = enter(I, first, rest);
  va_end(rest);
  return status;
}

template <size_t... I>
constexpr std::array<Word (*)(Word, ...), sizeof...(I)> make_entries(std::index_sequence<I...>) {
  return {entry_point<I>...};
}

constexpr auto entry_points = make_entries(std::make_index_sequence<kMaxEntries>());

Word succeed() { return 0; }
Word launch() { return note_launch(); }
Word fail() { return kFailure; }

void* make_function(const char* name, const StandIn& stand_in) {
  if (stand_in.kind == Kind::keep) return nullptr;
  if (stand_in.kind == Kind::native) return reinterpret_cast<void*>(stand_in.value);
  if (stand_in.kind == Kind::succeed) return reinterpret_cast<void*>(succeed);
  if (stand_in.kind == Kind::launch) return reinterpret_cast<void*>(launch);
  if (tables.entry_count == kMaxEntries) return reinterpret_cast<void*>(fail);
  tables.entries[tables.entry_count] = {name, &stand_in};
  return reinterpret_cast<void*>(entry_points[tables.entry_count++]);
}

}  // namespace

void add_stand_in(std::string pattern, StandIn stand_in) {
  const std::lock_guard guard(tables.mutex);
  tables.rules.push_front({std::move(pattern), std::move(stand_in)});
}

void* stand_in_for(const char* name) {
  const std::lock_guard guard(tables.mutex);
  const auto [at, fresh] = tables.chosen.try_emplace(name, nullptr);
  if (!fresh) return at->second;
  for (const Rule& rule : tables.rules)
    if (!fnmatch(rule.pattern.c_str(), name, 0))
      return at->second = make_function(at->first.c_str(), rule.stand_in);
  return nullptr;
}

void defer_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  // The first is the cause. Later ones come from the library's attempts to go on.
  if (!deferred) {
    if (traceback) PyException_SetTraceback(value, traceback);
    deferred = Py_NewRef(value);
  }
  Py_XDECREF(type);
  Py_XDECREF(value);
  Py_XDECREF(traceback);
}

PyObject* take_deferred_error() { return std::exchange(deferred, nullptr); }

void prefer_deferred_error() {
  if (!deferred || !PyErr_Occurred()) return;
  PyObject* error = take_deferred_error();
  PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
}

}  // namespace devmem
