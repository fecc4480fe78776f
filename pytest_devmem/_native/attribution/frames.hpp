// Walking the running Python frames. Everything here needs the GIL.
#pragma once

#include "compat.hpp"

namespace devmem {

// The flags of code whose frame can be resumed, and so be under other callers each time.
constexpr int kResumable = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;

inline PyCodeObject* code_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);  // the running frame holds it
  return code;
}

inline PyFrameObject* back_of(PyFrameObject* frame, const NoCollection&) {
  PyFrameObject* back = PyFrame_GetBack(frame);
  Py_XDECREF(back);  // it is running, so the interpreter holds it
  return back;
}

// Frame objects are recycled, so their address cannot tell two calls apart. We mark a frame in
// the spare bits of its boolean f_trace_lines instead, which Python sets to 1 in each new frame.
enum Mark : char { kVisited = 2, kWalked = 4, kCallersKnown = 8 };

inline Py_ssize_t trace_lines_offset = -1;  // set by init_sites()

inline char& marks_of(PyFrameObject* frame) {
  return reinterpret_cast<char*>(frame)[trace_lines_offset];
}

// Returns true if the mark is new. A frame whose f_trace_lines is off cannot be marked.
inline bool mark(PyFrameObject* frame, Mark mark) {
  char& marks = marks_of(frame);
  if (!marks || marks & mark) return false;
  marks |= mark;
  return true;
}

}  // namespace devmem
