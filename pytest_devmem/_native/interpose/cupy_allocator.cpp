// The allocator that CuPy calls: it books each block, and takes it from the BFC or the upstream.
#include "attribution/op_calls.hpp"
#include "attribution/operands.hpp"
#include "attribution/threads.hpp"
#include "bind/bindings.hpp"
#include "card/occupancy.hpp"
#include "interpose/cupy_pool.hpp"
#include "pool/arenas.hpp"
#include "pool/bfc.hpp"

namespace devmem {
namespace {

constexpr intptr_t kPerThreadStream = 2;

// CuPy's BaseMemory and MemoryPointer. connect() checks both layouts.
struct BaseMemory {
  PyObject_HEAD
  intptr_t ptr;
  size_t size;
  int device_id;
};
struct MemoryPointer {
  PyObject_HEAD
  void* vtable;
  intptr_t ptr;
  int device_id;
  BaseMemory* mem;
};

// The start of CuPy's ndarray. read_shape() uses it once an array has borne it out.
struct Array {
  PyObject_HEAD
  void *vtable, *weak_references;
  Py_ssize_t size, *shape_begin, *shape_end;
};

// Our subclass of BaseMemory. Its death ends the block.
struct Memory {
  BaseMemory base;
  Block* block;
  PyObject* owner;  // the allocator of a chunk, or the upstream's pointer
  Arena* arena;
  ChunkId chunk;
};

struct Allocator {
  nb::object upstream;
  nb::object grow;  // None: observe only
  vectorcallfunc call;
  Arenas arenas;
};

struct NewbornTag;
using NewbornArray = Newborn<NewbornTag>;

PyTypeObject *base_type, *pointer_type, *pooled_type, *memory_type, *dtype_type;
PyObject *token_name, *no_arguments, *adaptor;
PyGetSetDef shape_field, dtype_field, data_field;
Queue queue;
bool pool_is_watched = false;

template <typename T>
PyObject* object(T* pointer) {
  return reinterpret_cast<PyObject*>(pointer);
}
MemoryPointer* as_pointer(PyObject* pointer) { return reinterpret_cast<MemoryPointer*>(pointer); }
Memory* as_memory(PyObject* memory) { return reinterpret_cast<Memory*>(memory); }

nb::object owned(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

bool read_shape(PyObject* array, Shape& shape) {
  const nb::object dtype = nb::steal(dtype_field.get(array, dtype_field.closure));
  if (!dtype || !PyObject_TypeCheck(dtype.ptr(), dtype_type)) return PyErr_Clear(), false;
  static bool layout_holds = false;
  const auto* fields = reinterpret_cast<Array*>(array);
  const auto ndim = fields->shape_end - fields->shape_begin;
  if (layout_holds) {
    shape.set_dims(static_cast<int>(ndim), [&](int i) { return fields->shape_begin[i]; });
  } else {
    const nb::object dims = nb::steal(shape_field.get(array, shape_field.closure));
    if (!dims || !read_dims(dims.ptr(), shape)) return PyErr_Clear(), false;
    layout_holds = shape.items() > 1 && static_cast<uint64_t>(fields->size) == shape.items() &&
                   ndim == shape.ndim &&
                   std::equal(shape.dims, shape.dims + ndim, fields->shape_begin);
  }
  read_dtype(dtype.ptr(), shape);
  return true;
}

bool describe_array(PyObject* array, Operand& operand) {
  const nb::object data = nb::steal(data_field.get(array, data_field.closure));
  if (!data) return PyErr_Clear(), false;
  if (!PyObject_TypeCheck(data.ptr(), pointer_type)) return false;
  operand.address = as_pointer(data.ptr())->ptr;
  operand.device = std::clamp(as_pointer(data.ptr())->device_id + 1, 1, kDevices - 1);
  return read_shape(array, operand.shape);
}

void end_block(Memory* self) {
  if (Block* block = std::exchange(self->block, nullptr)) ledger.release(block, op_at_free());
  if (Arena* arena = std::exchange(self->arena, nullptr)) {
    arena->give_back(self->chunk);
    Allocator& allocator = *nb::inst_ptr<Allocator>(self->owner);
    if (allocator.grow.is_none()) allocator.arenas.release_free_regions();
  }
  Py_CLEAR(self->owner);
}

void memory_dealloc(PyObject* self) {
  end_block(as_memory(self));
  base_type->tp_dealloc(self);
  Py_DECREF(memory_type);
}

// The upstream's memory that this block is, or lies in.
PyObject* underlying(const Memory* self) {
  if (!self->owner) return nullptr;
  PyObject* pointer = self->owner;
  if (self->arena) pointer = self->arena->pointer_of(self->chunk);
  return object(as_pointer(pointer)->mem);
}

PyObject* memory_getattr(PyObject* self, PyObject* name) {
  PyObject* inner = underlying(as_memory(self));
  // isinstance() goes on seeing the upstream's type.
  if (inner && !PyUnicode_CompareWithASCIIString(name, "__class__"))
    return PyObject_GetAttr(inner, name);
  PyObject* value = PyObject_GenericGetAttr(self, name);
  if (value || !inner || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
  PyErr_Clear();
  return PyObject_GetAttr(inner, name);
}

// As PooledMemory.free(). Forwarding it would free the whole region.
PyObject* memory_free(PyObject* self, PyObject*) {
  end_block(as_memory(self));
  as_memory(self)->base.ptr = 0;
  Py_RETURN_NONE;
}

nb::object make_memory(intptr_t address, size_t size, int device) {
  nb::object memory = owned(memory_type->tp_alloc(memory_type, 0));
  BaseMemory& base = as_memory(memory.ptr())->base;
  base.ptr = address;
  base.size = size;
  base.device_id = device;
  return memory;
}

nb::object point_into(nb::object memory, intptr_t address) {
  nb::object result = owned(pointer_type->tp_new(pointer_type, no_arguments, nullptr));
  MemoryPointer* pointer = as_pointer(result.ptr());
  Py_DECREF(object(pointer->mem));
  pointer->mem = &as_memory(memory.release().ptr())->base;
  pointer->ptr = address;
  pointer->device_id = pointer->mem->device_id;
  return result;
}

struct InUpstream {
  Thread& thread;
  const bool was = std::exchange(thread.in_upstream, true);
  ~InUpstream() { thread.in_upstream = was; }
};

int checked(int result) {
  if (result == -1 && PyErr_Occurred()) throw nb::python_error();
  return result;
}

Arena& current_arena(Allocator& self, int device, intptr_t stream) {
  return self.arenas.get(device, stream, stream == kPerThreadStream ? this_thread().op.thread : 0);
}

Arena& current_arena(Allocator& self) {
  const int device = checked(queue.device(0));
  return current_arena(self, device, queue.stream());
}

struct Growing {
  const bool was = std::exchange(Arenas::growing, true);
  ~Growing() { Arenas::growing = was; }
};

// The upstream first gets the arena's free regions back, so that it chooses among the same blocks
// as it would without the BFC, and calls cudaMalloc no more often.
nb::object new_region(nb::handle handle, Allocator& self, Arena& arena, uint64_t bytes) {
  const nb::object grow = self.grow;
  const size_t regions = arena.pool().regions().size();
  Arenas::release_free_regions(arena);
  const InUpstream inside{this_thread()};
  const Growing growing;
  nb::object pointer = grow(handle, bytes, regions);
  if (!PyObject_TypeCheck(pointer.ptr(), pointer_type))
    throw nb::type_error("the upstream allocator did not return a MemoryPointer");
  return pointer;
}

// A chunk, or nothing if the request is the upstream's to serve.
nb::object take_chunk(nb::handle handle, Allocator& self, uint64_t bytes) {
  if (self.grow.is_none() || bytes > kMaxBytes) return {};
  const int device = checked(queue.device(0));
  const intptr_t stream = queue.stream();
  nb::object memory = make_memory(0, round_up(bytes, kGpuUnit), device);
  Memory* fields = as_memory(memory.ptr());
  Arena* arena = &current_arena(self, device, stream);
  fields->chunk = arena->take(fields->base.size);
  if (!fields->chunk) {
    nb::object pointer = new_region(handle, self, *arena, bytes);
    const MemoryPointer* region = as_pointer(pointer.ptr());
    arena = &current_arena(self, device, stream);  // Other threads have run meanwhile.
    arena->add_region(pointer.inc_ref().ptr(), region->ptr, region->mem->size);
    fields->chunk = arena->take(fields->base.size);
    if (!fields->chunk) return {};
  }
  fields->arena = arena;
  fields->owner = handle.inc_ref().ptr();
  fields->base.ptr = arena->pool().address(fields->chunk);
  return point_into(std::move(memory), fields->base.ptr);
}

// Ties a block to the life of `pointer`'s memory, and returns the pointer to hand out.
nb::object book(nb::object pointer, Request& request) {
  if (!PyObject_TypeCheck(pointer.ptr(), pointer_type) || !as_pointer(pointer.ptr())->ptr)
    return pointer;
  const MemoryPointer* fields = as_pointer(pointer.ptr());
  BaseMemory* inner = fields->mem;
  request.address = fields->ptr;
  request.device = checked_device(std::max(0, fields->device_id) + 1);
  // Memory that others hold too, such as a slab that a user slices, outlives this block.
  const bool sole = Py_REFCNT(object(inner)) == 1 && Py_REFCNT(pointer.ptr()) == 1;
  if (sole && Py_IS_TYPE(object(inner), memory_type) && !as_memory(object(inner))->block) {
    as_memory(object(inner))->block = track(request);
    return pointer;
  }
  nb::object memory = make_memory(inner->ptr, inner->size, inner->device_id);
  as_memory(memory.ptr())->block = track(request);
  if (sole && Py_IS_TYPE(object(inner), pooled_type)) {
    // PooledMemory has a __dict__, so the pool's own pointer can carry the block.
    if (PyObject_SetAttr(object(inner), token_name, memory.ptr())) throw nb::python_error();
    return pointer;
  }
  as_memory(memory.ptr())->owner = pointer.release().ptr();
  return point_into(std::move(memory), request.address);
}

nb::object obtain(nb::handle handle, uint64_t bytes) {
  Allocator& self = *nb::inst_ptr<Allocator>(handle);
  Thread& thread = this_thread();
  if (nb::object chunk = take_chunk(handle, self, bytes)) return chunk;
  const InUpstream inside{thread};
  return self.upstream(bytes);
}

nb::object allocate(nb::handle handle, nb::handle size) {
  const Allocator& self = *nb::inst_ptr<Allocator>(handle);
  Thread& thread = this_thread();
  const Py_ssize_t asked = PyNumber_AsSsize_t(size.ptr(), nullptr);
  if (asked < 0) PyErr_Clear();
  if (asked < 0 || static_cast<uint64_t>(asked) > kMaxBytes || thread.in_upstream)
    return self.upstream(size);

  Amount amount = Amount::exactly(asked);
  if (thread.estimate && thread.estimate->request == amount.bytes)
    amount = std::exchange(thread.estimate, std::nullopt)->size;
  if (!amount.bytes) return self.upstream(size);
  Request request{0,
                  {round_up(amount.bytes, kGpuUnit), round_up(amount.low, kGpuUnit),
                   round_up(amount.high, kGpuUnit), round_up(amount.unmodelled, kGpuUnit)}};
  if (PyObject* array = NewbornArray::take()) {
    Shape shape;
    if (read_shape(array, shape) && shape.bytes() == amount.bytes) request.origin.shape = shape;
  }
  for (bool first = true;; first = false) {
    Sparing sparing(first);
    try {
      return book(adaptor ? nb::handle(adaptor)(handle.attr("obtain"), amount.bytes)
                          : obtain(handle, amount.bytes),
                  request);
    } catch (nb::python_error& error) {
      if (sparing.might_fit) continue;
      report_refusal(request.size, error.value());
      throw;
    }
  }
}

// A vectorcall of its own: a bound __call__ would cost as much as the allocation.
PyObject* allocator_call(PyObject* self, PyObject* const* args, size_t count, PyObject* names) {
  if (PyVectorcall_NARGS(count) != 1 || (names && PyTuple_GET_SIZE(names)))
    return PyErr_Format(PyExc_TypeError, "an allocator takes one argument, the size");
  try {
    return allocate(self, args[0]).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void construct(nb::pointer_and_handle<Allocator> self, nb::object upstream, nb::object grow) {
  if (!pool_is_watched) grow = nb::none();  // The pool's methods would mislead.
  const nb::object pool = grow.is_none() ? nb::object() : upstream.attr("__self__");
  new (self.p) Allocator{std::move(upstream), std::move(grow), allocator_call, Arenas{pool.ptr()}};
  // Only an instance shows where nanobind puts the struct.
  PyTypeObject* type = Py_TYPE(self.h.ptr());
  type->tp_vectorcall_offset =
      reinterpret_cast<char*>(&self.p->call) - reinterpret_cast<char*>(self.h.ptr());
  type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
}

PyTypeObject* keep_type(nb::handle type) {
  return reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

PyGetSetDef field(nb::handle type, const char* name) {
  const nb::object descriptor = type.attr(name);
  if (!Py_IS_TYPE(descriptor.ptr(), &PyGetSetDescr_Type)) throw nb::type_error(name);
  return *reinterpret_cast<PyGetSetDescrObject*>(descriptor.ptr())->d_getset;
}

template <typename Function>
void load(Function& function, uintptr_t address) {
  function = reinterpret_cast<Function>(address);
}

void connect(nb::handle memory_module, nb::type_object array, nb::type_object dtype,
             uintptr_t get_device, uintptr_t get_stream, uintptr_t is_capturing) {
  if (memory_type) return;
  base_type = keep_type(memory_module.attr("BaseMemory"));
  pointer_type = keep_type(memory_module.attr("MemoryPointer"));
  pooled_type = keep_type(memory_module.attr("PooledMemory"));
  dtype_type = keep_type(dtype);
  if (base_type->tp_basicsize != sizeof(BaseMemory) || PyType_IS_GC(base_type) ||
      pointer_type->tp_basicsize != sizeof(MemoryPointer))
    throw nb::type_error("BaseMemory or MemoryPointer has another size");
  const nb::object sample = memory_module.attr("UnownedMemory")(4096, 512, nb::none(), 3);
  const nb::object offset = memory_module.attr("MemoryPointer")(sample, 8);
  const MemoryPointer* probe = as_pointer(offset.ptr());
  if (probe->ptr != 4104 || probe->device_id != 3 || object(probe->mem) != sample.ptr() ||
      probe->mem->ptr != 4096 || probe->mem->size != 512 || probe->mem->device_id != 3)
    throw nb::type_error("BaseMemory or MemoryPointer has another layout");
  shape_field = field(array, "shape");
  dtype_field = field(array, "dtype");
  data_field = field(array, "data");

  static PyMethodDef methods[] = {{"free", memory_free, METH_NOARGS, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(memory_dealloc)},
                                {Py_tp_getattro, reinterpret_cast<void*>(memory_getattr)},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec = {"pytest_devmem.TrackedMemory", sizeof(Memory), 0, Py_TPFLAGS_DEFAULT,
                             slots};
  memory_type = keep_type(owned(PyType_FromSpecWithBases(&spec, object(base_type))));
  token_name = PyUnicode_InternFromString("_devmem_block");
  no_arguments = PyTuple_New(0);
  load(queue.device, get_device);
  load(queue.stream, get_stream);
  load(queue.capturing, is_capturing);
  set_gpu_queue(queue);
  pool_is_watched = watch_pool_methods(memory_module.attr("MemoryPool"), queue.device);
  PyTypeObject* array_type = keep_type(array);
  add_array_type(array_type->tp_base, describe_array, nullptr);
  NewbornArray::watch(array_type, array_type->tp_base);
}

// From now on the upstream serves every request, and gets each region back once it is free.
void retire(Allocator& self) {
  self.grow = nb::none();
  self.arenas.release_free_regions();
}

}  // namespace

PyObject* book_direct(const std::function<PyObject*()>& allocate) {
  const InUpstream inside{this_thread()};
  PyObject* const pointer = allocate();
  if (inside.was || !pointer || !PyObject_TypeCheck(pointer, pointer_type)) return pointer;
  Request request{0, Amount::exactly(as_pointer(pointer)->mem->size)};
  request.source = Source::direct;
  try {
    return book(nb::steal(pointer), request).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

void bind_cupy_allocator(nb::module_& m) {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)}, {}};
  nb::class_<Allocator>(m, "CupyAllocator", nb::type_slots(slots), nb::is_weak_referenceable(),
                        nb::is_final())
      .def("__init__", construct, "upstream"_a, "grow"_a.none())
      .def_ro("upstream", &Allocator::upstream)
      .def("obtain", obtain)
      .def("retire", retire)
      .def("release_free_regions", [](Allocator& self) { self.arenas.release_free_regions(); })
      .def("describe", [](Allocator& self, uint64_t size) {
        return describe_pool(current_arena(self).pool(), size, "");
      });
  m.def("connect_cupy", connect);
  m.def(
      "set_gpu_adaptor",
      [](nb::handle next) { Py_XSETREF(adaptor, next.is_none() ? nullptr : next.inc_ref().ptr()); },
      "adaptor"_a.none());
}

}  // namespace devmem
