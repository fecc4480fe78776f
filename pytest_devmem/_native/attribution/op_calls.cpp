#include "attribution/op_calls.hpp"

#include <cmath>

#include "attribution/operands.hpp"
#include "attribution/threads.hpp"
#include "card/stand_ins.hpp"

namespace devmem {
namespace {

PyObject* device_timer = nullptr;

PyObject* object(Word word) { return reinterpret_cast<PyObject*>(word); }

// The arrays among a call's arguments or results, with lists and tuples opened.
class Operands {
 public:
  void add(PyObject* item, int depth = 2) {
    if (!item || item == Py_None) return;
    if (PyTuple_Check(item) || PyList_CheckExact(item)) {
      for (Py_ssize_t i = 0; depth && i < PySequence_Fast_GET_SIZE(item); i++) {
        PyObject* element = PySequence_Fast_GET_ITEM(item, i);
        // A long list of numbers is data, not operands.
        if (i == 32 && !count_) break;
        add(element, depth - 1);
      }
    } else if (count_ < kInline) {
      count_ += describe(item, inline_[count_]);
    } else if (Operand operand; describe(item, operand)) {
      rest_.push_back(operand);
      count_++;
    }
  }
  size_t size() const { return count_; }
  const Operand& operator[](size_t i) const {
    return i < kInline ? inline_[i] : rest_[i - kInline];
  }
  uint64_t bytes(size_t from = 0) const {
    uint64_t total = 0;
    for (size_t i = from; i < count_; i++) total += (*this)[i].shape.bytes();
    return total;
  }

 private:
  static constexpr size_t kInline = Signature::kMaxInputs;
  size_t count_ = 0;
  Operand inline_[kInline];
  std::vector<Operand> rest_;
};

bool is_out(PyObject* name) {
  return PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, "out") == 0;
}

Py_ssize_t input_count(const Hook& hook, PyObject* self) {
  if (hook.inputs >= 0) return hook.inputs;
  static PyObject* const nin = PyUnicode_InternFromString("nin");
  PyObject* value = PyObject_GetAttr(self, nin);
  const Py_ssize_t count = value ? PyLong_AsSsize_t(value) : -1;
  Py_XDECREF(value);
  if (count < 0) PyErr_Clear();
  return count < 0 ? PY_SSIZE_T_MAX : count;
}

void collect(const Hook& hook, Word a, Word b, Word c, Word d, Operands& in, Operands& out) {
  in.add(object(a));
  PyObject* const* args = nullptr;
  Py_ssize_t count = 0;
  switch (hook.convention) {
    case Convention::self_only:
      return;
    case Convention::one:
      return in.add(object(b));
    case Convention::two:
      in.add(object(b));
      return in.add(object(c));
    case Convention::tuple:
    case Convention::tuple_dict:
      if (b) args = &PyTuple_GET_ITEM(object(b), 0), count = PyTuple_GET_SIZE(object(b));
      break;
    case Convention::array:
    case Convention::array_names:
      args = reinterpret_cast<PyObject* const*>(b), count = PyVectorcall_NARGS(c);
  }
  const Py_ssize_t inputs = input_count(hook, object(a));
  for (Py_ssize_t i = 0; i < count; i++) (i < inputs ? in : out).add(args[i]);
  if (hook.convention == Convention::array_names && d) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object(d)); i++)
      (is_out(PyTuple_GET_ITEM(object(d), i)) ? out : in).add(args[count + i]);
  } else if (hook.convention == Convention::tuple_dict && c) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(object(c), &at, &name, &value);)
      (is_out(name) ? out : in).add(value);
  }
}

uint64_t last_dim(const Shape& shape) { return shape.ndim ? shape.dims[shape.ndim - 1] : 1; }

void add_cost(Op& op, Cost cost, const Operands& in, const Operands& out) {
  const uint64_t result_items = out.size() ? out[0].shape.items() : 1;
  uint64_t read = in.bytes(), written = out.bytes();
  // NumPy returns a scalar, not an array, for a result of no dimensions.
  if (!out.size() && in.size() && cost <= Cost::matmul) written = in[0].shape.itemsize;
  if (cost == Cost::elementwise) op.flops += result_items;
  if (cost == Cost::reduce && in.size()) op.flops += in[0].shape.items();
  if (cost == Cost::matmul && in.size() > 1) op.flops += 2 * result_items * last_dim(in[0].shape);
  if (cost == Cost::fft && in.size()) {
    const Shape& shape = in[0].shape;
    const double length = std::max<uint64_t>(1, last_dim(shape));
    op.flops += static_cast<uint64_t>(5 * std::log2(length) * shape.items());
  }
  if (cost == Cost::gather) read = written + in.bytes(1);
  if (cost == Cost::in_place) read = in.bytes(1), written = in.size() ? in[0].shape.bytes() : 0;
  op.read += read;
  op.written += written;
}

struct Place {
  Device device = 0;
  uint64_t stream = kAnyStream;
  bool capturing = false;
};

[[gnu::noinline]] Place place_on_gpu(const Hook& hook) {
  Place place;
  const int device = hook.queue->device(0);
  if (device >= 0 && device + 1 < kDevices) {
    place.device = static_cast<Device>(device + 1);
    if (ledger.recording()) {
      place.stream = hook.queue->stream();
      // CuPy raises for a capture that is invalidated but has not ended.
      place.capturing =
          place.stream && (hook.queue->capturing(place.stream, 0) > 0 || PyErr_Occurred());
    }
  }
  PyErr_Clear();  // with no driver, the call itself will say so
  return place;
}

Place place_of(const Hook& hook) { return hook.queue ? place_on_gpu(hook) : Place{}; }

void record_uses(Op& op, Cost cost, const Place& place, const Operands& in, const Operands& out,
                 bool view, bool outermost) {
  op.last_tick = ledger.tick();
  const auto use = [&](const Operand& operand, int flags) {
    flags |= (place.capturing ? kGraph : 0) | (operand.foreign ? kExported : 0);
    ledger.use(operand.address,
               {0, op.serial, op.last_tick, place.stream, static_cast<uint8_t>(flags)});
  };
  for (size_t i = 0; i < in.size(); i++) {
    const bool written = cost == Cost::opaque || (cost == Cost::in_place && i == 0);
    use(in[i], written ? kRead | kWrite : kRead);
  }
  for (size_t i = 0; i < out.size(); i++)
    use(out[i], view ? (outermost ? kView : kRead) : outermost ? kWrite | kResult : kWrite);
}

void record_signature(Signature& signature, const Operands& in, const Operands& out) {
  if (!signature.count) {
    signature.count = static_cast<uint8_t>(std::min<size_t>(in.size(), Signature::kMaxInputs));
    for (int i = 0; i < signature.count; i++) signature.inputs[i] = in[i].shape;
  }
  if (out.size()) signature.output = out[0].shape;
}

[[gnu::noinline]] void account(Thread& thread, const Hook& hook, const Place& place, Word a, Word b,
                               Word c, Word d, Word result, bool allocated) {
  Op& op = thread.op;
  const bool outermost = thread.call.depth == 1, recording = ledger.recording();
  Operands in, out;
  collect(hook, a, b, c, d, in, out);
  const bool given_out = out.size();
  if (!given_out && !hook.returns_status) out.add(object(result), 1);
  const bool view =
      !allocated && !given_out && (hook.cost == Cost::move || hook.cost == Cost::gather);
  for (size_t i = 0; allocated && i < out.size(); i++)
    if (out[i].foreign) ledger.label(out[i].address, out[i].shape);
  if (outermost) {
    if (hook.cost != Cost::none && !view) add_cost(op, hook.cost, in, out);
    if ((in.size() && in[0].foreign) || (out.size() && out[0].foreign))
      thread.call.repeatable = nullptr;
    if (in.size()) op.device = std::max(op.device, in[0].device);
    if (recording) record_signature(op.signature, in, out);
  }
  if (recording) record_uses(op, hook.cost, place, in, out, view, outermost);
}

[[gnu::noinline]] void note_export(Thread& thread, const Hook& hook, PyObject* array) {
  Operand operand;
  thread.describing = true;
  const bool known = describe(array, operand);
  thread.describing = false;
  if (!known) return;
  if (!thread.call.depth) {
    const Caller caller = find_caller();
    if (hook.cost != Cost::address || !caller.entry) {
      ledger.use(operand.address, {0, 0, ledger.tick(), kAnyStream, kExported});
      return;
    }
    enter_op(thread, caller, 0);
  }
  Op& op = thread.op;
  op.last_tick = ledger.tick();
  ledger.use(operand.address, {0, op.serial, op.last_tick, kAnyStream, kRead | kWrite});
}

[[gnu::noinline]] NameId look_up_name(Hook& hook, PyObject* self) {
  if (!hook.name_attribute) return hook.name_id = intern_name(hook.name);
  PyObject* text = PyObject_GetAttr(self, hook.name_attribute);
  const NameId name = intern_name(text ? text : Py_None, hook.name);
  Py_XDECREF(text);
  return name;
}

NameId name_of(Hook& hook, PyObject* self) {
  return hook.name_id ? hook.name_id : look_up_name(hook, self);
}

// A failure of ours must not fail the user's call.
PyObject* checked(PyObject* result, PyObject* culprit) {
  if (!result) PyErr_WriteUnraisable(culprit);
  return result;
}

inline void begin_call(Thread& thread, Hook& hook, PyObject* self, const Place& place,
                       bool recording) {
  Op& op = thread.op;
  thread.call.state = PyThreadState_Get();
  thread.call.frame = frame_identity(thread.call.state);
  const Caller caller = find_caller(thread.call.state);
  // Only a recorder tells the calls of a loop apart, so the others need no lock for each.
  const bool plain =
      !caller.entry && !recording && !hook.name_attribute && thread.importing != Importing::library;
  if (plain && thread.call.repeatable == &hook && op.unpublished && op.device == place.device) {
    repeat_op(thread, caller);
    return;
  }
  enter_op(thread, caller, caller.entry ? 0 : name_of(hook, self));
  thread.call.repeatable = plain ? &hook : nullptr;
  op.device = std::max(op.device, place.device);
  op.eager = op.eager && hook.eager && !place.capturing;
  if (!thread.call.fixed_category) op.category = std::max(op.category, hook.category);
}

bool succeeded(const Hook& hook, Word result) {
  return hook.returns_status ? static_cast<int>(result) >= 0 : result != 0;
}

// Slicing a NumPy array is the commonest call of all, and adds nothing to its op's cost.
bool is_host_view(const Hook& hook, PyObject* array, bool allocated) {
  return !allocated && hook.cost == Cost::gather && hook.convention == Convention::one &&
         Py_IS_TYPE(array, numpy_array_type);
}

// NumPy's operands only tell an op's cost. Those of other libraries also tell its device.
bool needs_operands() { return ledger.wants_costs() || has_other_array_types; }

// When the function returns, so have its callbacks, and the thread's op is this call's again.
inline Word call_original(Word a, Word b, Word c, Word d, const Hook& hook, Thread& thread) {
  const size_t interrupted = thread.interrupted.size();
  const Word result = hook.original(a, b, c, d);
  if (thread.interrupted.size() > interrupted) leave_callbacks(thread, interrupted);
  return result;
}

// With windows only: the outermost call is counted, and nothing is timed.
inline Word call_counted(Word a, Word b, Word c, Word d, Hook& hook, Thread& thread) {
  if (thread.call.depth || hook.cost >= Cost::address) return hook.original(a, b, c, d);
  Op& op = thread.op;
  const Place place = place_of(hook);
  begin_call(thread, hook, object(a), place, false);
  const uint64_t allocations = op.allocations;
  thread.call.depth = 1;
  const Word result = call_original(a, b, c, d, hook, thread);
  const bool allocated = op.allocations != allocations;
  if (needs_operands() && hook.cost != Cost::none && succeeded(hook, result) &&
      !is_host_view(hook, object(a), allocated)) {
    thread.describing = true;
    account(thread, hook, place, a, b, c, d, result, allocated);
    thread.describing = false;
  }
  thread.call.depth = 0;
  if (!op.composite) op.active = false;
  return result;
}

[[gnu::noinline]] Word call_recorded(Word a, Word b, Word c, Word d, Hook& hook, Thread& thread) {
  if (hook.cost >= Cost::address) {
    note_export(thread, hook, object(a));
    return hook.original(a, b, c, d);
  }
  Op& op = thread.op;
  const bool outermost = !thread.call.depth;
  const Place place = place_of(hook);
  PyObject *timer = nullptr, *token = nullptr;
  if (outermost) {
    begin_call(thread, hook, object(a), place, true);
    if (device_timer && place.device && !place.capturing) {
      Py_INCREF(timer = device_timer);
      token = checked(PyObject_CallMethod(timer, "begin", nullptr), timer);
    }
  }
  const uint64_t allocations = op.allocations;
  const int64_t start = hook.listener ? now_ns() : 0;

  thread.call.depth++;
  const Word result = call_original(a, b, c, d, hook, thread);
  if (outermost) op.end = now_ns();
  if (succeeded(hook, result)) {
    thread.describing = true;
    account(thread, hook, place, a, b, c, d, result, op.allocations != allocations);
    // The listener comes first, so that it can take the call out of the op's device time.
    if (hook.listener)
      Py_XDECREF(checked(PyObject_CallFunction(hook.listener, "OL",
                                               hook.returns_status ? a : result, now_ns() - start),
                         hook.listener));
    if (token)
      Py_XDECREF(checked(PyObject_CallMethod(timer, "end", "OK", token, op.serial), timer));
    thread.describing = false;
  }
  thread.call.depth--;

  Py_XDECREF(token);
  Py_XDECREF(timer);
  if (outermost && !op.composite) ledger.finish(op);
  return result;
}

inline Word call_observed(Word a, Word b, Word c, Word d, Hook& hook) {
  if (!ledger.watched()) return hook.original(a, b, c, d);
  Thread& thread = this_thread();
  if (thread.describing) return hook.original(a, b, c, d);
  if (thread.near_callback()) follow_callback(thread);
  return ledger.recording() ? call_recorded(a, b, c, d, hook, thread)
                            : call_counted(a, b, c, d, hook, thread);
}

}  // namespace

[[gnu::flatten]] Word call_hooked(Word a, Word b, Word c, Word d, Hook& hook) {
  const Word result = call_observed(a, b, c, d, hook);
  if (!succeeded(hook, result)) prefer_deferred_error();
  return result;
}

void set_device_timer(PyObject* timer) {
  Py_XINCREF(timer);
  Py_XSETREF(device_timer, timer);
}

}  // namespace devmem
