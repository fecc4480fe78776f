// Reads the address, shape and dtype of arrays without keeping them. Needs the GIL.
#pragma once

#include <Python.h>

#include <utility>

#include "ledger/records.hpp"

namespace devmem {

struct Operand {
  bool foreign;  // described by a callback: its library holds and uses arrays out of our sight
  uint64_t address;
  Device device;
  Shape shape;
};

using Describe = bool (*)(PyObject* array, Operand& operand);

// Describes instances of `type` natively, or else through `callback(array)`, which returns
// (address, device, kind, itemsize, shape) or None.
void add_array_type(PyTypeObject* type, Describe describe, PyObject* callback);
bool describe(PyObject* object, Operand& operand);

inline PyTypeObject* numpy_array_type = nullptr;
inline bool has_other_array_types = false;

// NumPy's dtype objects, which CuPy uses too.
void set_numpy_abi(int major);
void read_dtype(PyObject* dtype, Shape& shape);
bool read_dims(PyObject* tuple, Shape& shape);

// An allocator is told a size and nothing else. The array that it is allocating for is the
// one made last, so these hooks remember that one until it dies.
template <typename Tag>
class Newborn {
 public:
  static void watch(PyTypeObject* type, PyTypeObject* base) {
    type_ = type;
    alloc_ = std::exchange(type->tp_alloc, alloc);
    dealloc_ = std::exchange(base->tp_dealloc, dealloc);
  }
  static PyObject* take() { return std::exchange(array_, nullptr); }

 private:
  static PyObject* alloc(PyTypeObject* type, Py_ssize_t items) {
    PyObject* array = alloc_(type, items);
    if (type == type_) array_ = array;
    return array;
  }
  static void dealloc(PyObject* array) {
    if (array == array_) array_ = nullptr;
    dealloc_(array);
  }
  static inline PyTypeObject* type_;
  static inline PyObject* array_;
  static inline allocfunc alloc_;
  static inline destructor dealloc_;
};

}  // namespace devmem
