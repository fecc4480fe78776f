// Puts thunks into the function pointers of an array library. Its Python objects stay the
// same, so earlier imports are covered and no argument gains a reference.
#include <array>
#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "attribution/op_calls.hpp"
#include "attribution/operands.hpp"
#include "bind/bindings.hpp"

namespace devmem {
namespace {

constexpr size_t kMaxHooks = 4096;  // PyTorch alone has about 1,700 functions
Hook* hooks[kMaxHooks];
size_t hook_count = 0;
std::unordered_set<void*>& hooked = *new std::unordered_set<void*>;

template <size_t I>
Word thunk(Word a, Word b, Word c, Word d) {
  return call_hooked(a, b, c, d, *hooks[I]);
}

template <size_t... I>
constexpr std::array<Native, sizeof...(I)> make_thunks(std::index_sequence<I...>) {
  return {thunk<I>...};
}

constexpr auto thunks = make_thunks(std::make_index_sequence<kMaxHooks>());

// What Python says about the functions it hooks.
struct Spec {
  std::string name;
  Category category;
  Cost cost;
  int inputs;
  std::optional<std::string> name_attribute;
  bool eager, on_gpu;
  nb::object listener;
};

Queue gpu_queue;

bool install(void* slot, Convention convention, bool returns_status, const Spec& spec) {
  const Native original = *static_cast<Native*>(slot);
  if (!original || hook_count == kMaxHooks || !hooked.insert(slot).second) return false;
  hooks[hook_count] = new Hook{
      original,
      convention,
      returns_status,
      spec.cost,
      spec.category,
      spec.eager,
      spec.inputs,
      spec.name,
      spec.name_attribute ? PyUnicode_InternFromString(spec.name_attribute->c_str()) : nullptr,
      spec.on_gpu && gpu_queue.device ? &gpu_queue : nullptr,
      spec.listener.is_none() ? nullptr : spec.listener.inc_ref().ptr()};
  try {
    overwrite(slot, reinterpret_cast<void*>(thunks[hook_count++]));
  } catch (const std::system_error&) {
    return false;  // This may be inside a user's import, and the bytes count without the hook.
  }
  return true;
}

// A built-in function hashes its C pointer. Dictionaries keyed by np.empty or torch.add
// must go on working, so a hooked function hashes the pointer that it had.
std::unordered_map<PyMethodDef*, PyMethodDef>& unhooked =
    *new std::unordered_map<PyMethodDef*, PyMethodDef>;
hashfunc builtin_hash = nullptr;

Py_hash_t stable_hash(PyObject* object) {
  PyCFunctionObject function = *reinterpret_cast<PyCFunctionObject*>(object);
  const auto at = unhooked.find(function.m_ml);
  if (at == unhooked.end()) return builtin_hash(object);
  function.m_ml = &at->second;
  return builtin_hash(reinterpret_cast<PyObject*>(&function));
}

PyMethodDef& remember(PyMethodDef* method) {
  if (!builtin_hash) builtin_hash = std::exchange(PyCFunction_Type.tp_hash, stable_hash);
  return unhooked.try_emplace(method, *method).first->second;
}

PyMethodDef* method_of(PyObject* object) {
  if (Py_IS_TYPE(object, &PyMethodDescr_Type))
    return reinterpret_cast<PyMethodDescrObject*>(object)->d_method;
  // Cython's function type starts with the fields of a built-in function.
  const std::string_view type = Py_TYPE(object)->tp_name;
  if (PyCFunction_Check(object) || type.find("cython_function_or_method") != type.npos)
    return reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
  return nullptr;
}

std::optional<Convention> convention_of(const PyMethodDef* method) {
  switch (method ? method->ml_flags & ~(METH_CLASS | METH_STATIC | METH_COEXIST) : 0) {
    case METH_NOARGS:
      return Convention::self_only;
    case METH_O:
      return Convention::one;
    case METH_VARARGS:
      return Convention::tuple;
    case METH_VARARGS | METH_KEYWORDS:
      return Convention::tuple_dict;
    case METH_FASTCALL:
      return Convention::array;
    case METH_FASTCALL | METH_KEYWORDS:
      return Convention::array_names;
  }
  return std::nullopt;
}

bool hook_function(nb::handle target, const Spec& spec) {
  PyObject* object = target.ptr();
  if (Py_IS_TYPE(object, &PyGetSetDescr_Type))
    return install(&reinterpret_cast<PyGetSetDescrObject*>(object)->d_getset->get,
                   Convention::self_only, false, spec);
  PyMethodDef* method = method_of(object);
  const auto convention = convention_of(method);
  if (!convention) return false;
  remember(method);
  return install(&method->ml_meth, *convention, false, spec);
}

bool hook_instance(nb::handle target, const Spec& spec) {
  PyTypeObject* type = Py_TYPE(target.ptr());
  if (!PyType_HasFeature(type, Py_TPFLAGS_HAVE_VECTORCALL)) return false;
  target.inc_ref();  // its address must never be another object's
  return install(reinterpret_cast<char*>(target.ptr()) + type->tp_vectorcall_offset,
                 Convention::array_names, false, spec);
}

bool hook_slot(nb::type_object target, const std::string& slot, const Spec& spec) {
  auto* type = reinterpret_cast<PyTypeObject*>(target.inc_ref().ptr());
  PyMappingMethods* mapping = type->tp_as_mapping;
  if (slot == "call") return install(&type->tp_call, Convention::tuple_dict, false, spec);
  if (slot == "init") return install(&type->tp_init, Convention::tuple_dict, true, spec);
  if (slot == "getitem")
    return mapping && install(&mapping->mp_subscript, Convention::one, false, spec);
  if (slot == "setitem")
    return mapping && install(&mapping->mp_ass_subscript, Convention::two, true, spec);
  if (slot == "matmul")
    return type->tp_as_number &&
           install(&type->tp_as_number->nb_matrix_multiply, Convention::one, false, spec);
  if (slot == "buffer")
    return type->tp_as_buffer &&
           install(&type->tp_as_buffer->bf_getbuffer, Convention::self_only, true, spec);
  throw nb::value_error("unknown slot");
}

// Redirects: a built-in function calls a Python one instead, under whatever name it is held.
struct Redirect {
  PyObject* target;
  Convention convention;
};
constexpr size_t kMaxRedirects = 12;
Redirect redirects[kMaxRedirects];
size_t redirect_count = 0;

template <size_t I>
PyObject* redirected(PyObject*, void* args, void* count_or_kwargs, PyObject* names) {
  const auto& [target, convention] = redirects[I];
  if (convention == Convention::self_only) return PyObject_CallNoArgs(target);
  if (convention == Convention::tuple) count_or_kwargs = nullptr;
  if (convention == Convention::tuple || convention == Convention::tuple_dict)
    return PyObject_Call(target, static_cast<PyObject*>(args),
                         static_cast<PyObject*>(count_or_kwargs));
  return PyObject_Vectorcall(target, static_cast<PyObject**>(args),
                             reinterpret_cast<size_t>(count_or_kwargs),
                             convention == Convention::array ? nullptr : names);
}

template <size_t... I>
constexpr auto make_redirected(std::index_sequence<I...>) {
  return std::array{redirected<I>...};
}

nb::object redirect(nb::handle function, nb::handle target) {
  static constexpr auto entries = make_redirected(std::make_index_sequence<kMaxRedirects>());
  PyMethodDef* method = PyCFunction_Check(function.ptr()) ? method_of(function.ptr()) : nullptr;
  const auto convention = convention_of(method);
  if (redirect_count == kMaxRedirects || !convention || convention == Convention::one)
    throw nb::type_error("this function cannot be redirected");
  nb::object original =
      nb::steal(PyCFunction_New(&remember(method), PyCFunction_GET_SELF(function.ptr())));
  redirects[redirect_count] = {target.inc_ref().ptr(), *convention};
  overwrite(&method->ml_meth, reinterpret_cast<void*>(entries[redirect_count++]));
  return original;
}

}  // namespace

void set_gpu_queue(const Queue& queue) { gpu_queue = queue; }

void bind_op_hooks(nb::module_& m) {
  nb::enum_<Cost>(m, "Cost")
      .value("none", Cost::none)
      .value("elementwise", Cost::elementwise)
      .value("reduce", Cost::reduce)
      .value("matmul", Cost::matmul)
      .value("fft", Cost::fft)
      .value("move", Cost::move)
      .value("gather", Cost::gather)
      .value("in_place", Cost::in_place)
      .value("opaque", Cost::opaque)
      .value("address", Cost::address)
      .value("exported", Cost::exported);
  nb::class_<Spec>(m, "OpSpec")
      .def(nb::init<std::string, Category, Cost, int, std::optional<std::string>, bool, bool,
                    nb::object>(),
           "name"_a, "category"_a, "cost"_a, nb::kw_only(), "inputs"_a = INT32_MAX,
           "name_attribute"_a = nb::none(), "eager"_a = true, "on_gpu"_a = false,
           "listener"_a = nb::none());
  m.def("hook_function", hook_function, "target"_a.none(), "spec"_a);
  m.def("hook_instance", hook_instance);
  m.def("hook_slot", hook_slot);
  m.def("redirect", redirect);
  m.def("add_array_type", [](nb::type_object type, nb::callable describe) {
    add_array_type(reinterpret_cast<PyTypeObject*>(type.ptr()), nullptr, describe.ptr());
  });
}

}  // namespace devmem
