// C functions that call Python ones. ctypes cannot do this job: it swallows exceptions, and
// CuPy expects its runtime's to propagate.
#include <array>

#include "bind/bindings.hpp"
#include "compat.hpp"

namespace devmem {
namespace {

using Word = intptr_t;
constexpr size_t kMaxTrampolines = 512, kMaxArguments = 16;

// Arguments: i int, u unsigned, p signed word, z unsigned word, O object.
// Results: O object, i int (-1 on error), j int (-2 on error), p word (0 on error), z word (-1 on
// error), and s, a C library's status: its caller does not hold the GIL and takes no exception.
struct Target {
  PyObject* callable;
  std::string arguments;
  char result;
};

Target* targets[kMaxTrampolines];
size_t target_count = 0;

PyObject* to_object(char code, Word word) {
  switch (code) {
    case 'i':
      return PyLong_FromLong(static_cast<int>(word));
    case 'u':
      return PyLong_FromUnsignedLong(static_cast<unsigned>(word));
    case 'p':
      return PyLong_FromSsize_t(word);
    case 'z':
      return PyLong_FromSize_t(word);
  }
  return Py_NewRef(reinterpret_cast<PyObject*>(word));
}

Word invoke(const Target& target, const Word* words) {
  // Destructors call in while an exception is on its way up.
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* args[kMaxArguments];
  const size_t count = target.arguments.size();
  bool complete = true;
  for (size_t i = 0; i < count; i++)
    complete &= !!(args[i] = to_object(target.arguments[i], words[i]));
  PyObject* result =
      complete ? PyObject_Vectorcall(target.callable, args, count, nullptr) : nullptr;
  for (size_t i = 0; i < count; i++) Py_XDECREF(args[i]);

  Word word = reinterpret_cast<Word>(result);
  if (result && target.result != 'O') {
    word = result == Py_None ? 0 : PyLong_AsSsize_t(result);
    Py_DECREF(result);
  }
  if (PyErr_Occurred()) {
    word = target.result == 'O' || target.result == 'p' ? 0 : target.result == 'j' ? -2 : -1;
    if (target.result == 's') PyErr_WriteUnraisable(target.callable);
  }
  if (type) PyErr_Restore(type, value, traceback);
  return word;
}

[[gnu::noinline]] Word enter(size_t index, const Word* words) {
  const Target& target = *targets[index];
  // CuPy still frees during shutdown, when the Python side may be half gone.
  if (Py_IsFinalizing())
    return target.result == 'O' ? reinterpret_cast<Word>(Py_NewRef(Py_None)) : 0;
  if (target.result != 's') return invoke(target, words);
  const PyGILState_STATE state = PyGILState_Ensure();
  const Word status = invoke(target, words);
  PyGILState_Release(state);
  return status;
}

// On the supported ABIs integers and pointers travel alike, and reading more words than the
// caller passed only yields junk that is never used.
template <size_t I>
Word trampoline(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j,
                Word k, Word l, Word m, Word n, Word o, Word p) {
  const Word words[kMaxArguments] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p};
  return enter(I, words);
}

template <size_t... I>
constexpr auto make_trampolines(std::index_sequence<I...>) {
  return std::array{trampoline<I>...};
}

constexpr auto trampolines = make_trampolines(std::make_index_sequence<kMaxTrampolines>());

// The one entry that returns a float: eventElapsedTime.
PyObject* float_callable = nullptr;
float float_trampoline(Word a, Word b) {
  const nb::object result = nb::steal(PyObject_CallFunction(float_callable, "nn", a, b));
  return result ? static_cast<float>(PyFloat_AsDouble(result.ptr())) : 0;
}

uintptr_t make_trampoline(nb::callable callable, const std::string& arguments, char result) {
  if (result == 'f' && arguments == "pp" && !float_callable) {
    float_callable = callable.release().ptr();
    return reinterpret_cast<uintptr_t>(float_trampoline);
  }
  if (target_count == kMaxTrampolines || arguments.size() > kMaxArguments ||
      arguments.find_first_not_of("iupzO") != arguments.npos ||
      std::string_view("Oijpzs").find(result) == arguments.npos)
    throw nb::value_error("no trampoline is left for this signature");
  targets[target_count] = new Target{callable.release().ptr(), arguments, result};
  return reinterpret_cast<uintptr_t>(trampolines[target_count++]);
}

}  // namespace

void bind_trampolines(nb::module_& m) { m.def("make_trampoline", make_trampoline); }

}  // namespace devmem
