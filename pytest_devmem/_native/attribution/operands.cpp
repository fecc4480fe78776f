#include "attribution/operands.hpp"

namespace devmem {
namespace {

struct ArrayType {
  PyTypeObject* type;
  Describe describe;
  PyObject* callback;
};

// The start of PyArray_Descr. NumPy 2 moved and widened the item size.
struct Dtype {
  PyObject_HEAD
  PyTypeObject* scalar_type;
  char kind, code, byte_order, flags;
  int number;
  union {
    int itemsize_v1;
    uint64_t flags_v2;
  };
  Py_ssize_t itemsize_v2;
};

std::vector<ArrayType>& array_types = *new std::vector<ArrayType>;
int numpy_abi = 2;

bool ask(PyObject* callback, PyObject* array, Operand& operand) {
  PyObject* answer = PyObject_CallOneArg(callback, array);
  PyObject* dims;
  unsigned long long address;
  int kind;
  const bool known = answer && PyTuple_Check(answer) &&
                     PyArg_ParseTuple(answer, "KbCIO", &address, &operand.device, &kind,
                                      &operand.shape.itemsize, &dims) &&
                     operand.device < kDevices && read_dims(dims, operand.shape);
  if (known) {
    operand.address = address;
    operand.shape.kind = static_cast<char>(kind);
  } else if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();  // the user's call must not fail for us, but Ctrl-C must get through
  }
  PyErr_Clear();
  Py_XDECREF(answer);
  return known;
}

}  // namespace

void add_array_type(PyTypeObject* type, Describe describe, PyObject* callback) {
  Py_INCREF(type);
  Py_XINCREF(callback);
  has_other_array_types |= type != numpy_array_type;
  array_types.push_back({type, describe, callback});
}

bool describe(PyObject* object, Operand& operand) {
  constexpr unsigned long kNeverArrays = Py_TPFLAGS_LONG_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS |
                                         Py_TPFLAGS_UNICODE_SUBCLASS | Py_TPFLAGS_TYPE_SUBCLASS;
  if (Py_TYPE(object)->tp_flags & kNeverArrays || PySlice_Check(object)) return false;
  for (const ArrayType& entry : array_types) {
    // No subclass is smaller than its base, which rules out scalars with no search.
    if (Py_TYPE(object)->tp_basicsize < entry.type->tp_basicsize ||
        !PyObject_TypeCheck(object, entry.type))
      continue;
    operand.foreign = !entry.describe;
    return entry.describe ? entry.describe(object, operand) : ask(entry.callback, object, operand);
  }
  return false;
}

void set_numpy_abi(int major) { numpy_abi = major; }

void read_dtype(PyObject* object, Shape& shape) {
  const auto* dtype = reinterpret_cast<Dtype*>(object);
  shape.kind = dtype->kind ? dtype->kind : 'V';
  shape.itemsize = static_cast<uint32_t>(numpy_abi < 2 ? dtype->itemsize_v1 : dtype->itemsize_v2);
}

bool read_dims(PyObject* tuple, Shape& shape) {
  if (!PyTuple_Check(tuple)) return false;
  const int count = static_cast<int>(PyTuple_GET_SIZE(tuple));
  for (int i = 0; i < count; i++)
    if (!PyLong_Check(PyTuple_GET_ITEM(tuple, i))) return false;
  shape.set_dims(count, [&](int i) { return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, i)); });
  return true;
}

}  // namespace devmem
