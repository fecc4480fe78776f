// Everything that differs between the supported versions of CPython, 3.10 to 3.15.
#pragma once

#include <Python.h>
#include <frameobject.h>

#include <algorithm>
#include <cstdint>

#ifdef Py_GIL_DISABLED
#error "pytest-devmem relies on the GIL, so it does not support free-threaded Python"
#endif

#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#define Py_IsFinalizing _Py_IsFinalizing
#endif

namespace devmem {

// The thread's innermost frame, as a pointer that is only good for comparing, or null if it runs
// no Python code. The public way to get a frame would make an object of it, which costs more than
// the allocation that we record.
inline const void* frame_identity(const PyThreadState* state) {
#if PY_VERSION_HEX >= 0x030F0000
  // Every thread's stack now ends in a frame that has no code.
  return state->current_frame == state->base_frame ? nullptr : state->current_frame;
#elif PY_VERSION_HEX >= 0x030D0000
  return state->current_frame;
#elif PY_VERSION_HEX >= 0x030B0000
  return state->cframe->current_frame;
#else
  return state->frame;
#endif
}

// The index of the instruction that `frame` is running.
inline uint32_t instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return std::max(0, PyFrame_GetLasti(frame)) / 2;
#else
  return std::max(0, frame->f_lasti);
#endif
}

// The address of the thread's running instruction, or null on Python 3.10. It is the eighth word
// of an interpreter frame. That layout is private, so callers must confirm an address with
// is_address_of() before they rely on it.
inline const void* instruction_address([[maybe_unused]] const PyThreadState* state) {
#if PY_VERSION_HEX >= 0x030B0000
  if (const void* frame = frame_identity(state)) return static_cast<void* const*>(frame)[7];
#endif
  return nullptr;
}

inline bool is_address_of([[maybe_unused]] const void* address, [[maybe_unused]] PyCodeObject* code,
                          [[maybe_unused]] uint32_t instruction) {
#if PY_VERSION_HEX >= 0x030B0000
  return address == code->co_code_adaptive + 2 * instruction;
#else
  return false;
#endif
}

// Python 3.10 knows no columns, and leaves those two as they are.
inline void locate(PyCodeObject* code, int offset, int& line, [[maybe_unused]] int& column,
                   int& end_line, [[maybe_unused]] int& end_column) {
#if PY_VERSION_HEX >= 0x030B0000
  PyCode_Addr2Location(code, offset, &line, &column, &end_line, &end_column);
#else
  line = end_line = PyCode_Addr2Line(code, offset);
#endif
}

// Python 3.11 may start a collection when it makes a frame object. We walk frames from inside
// an allocator, where a collection would free arrays and so call that allocator again.
struct NoCollection {
#if PY_VERSION_HEX >> 16 == 0x030B
  const int was_on = PyGC_Disable();
  ~NoCollection() {
    if (was_on) PyGC_Enable();
  }
#else
  ~NoCollection() {}
#endif
};

}  // namespace devmem
