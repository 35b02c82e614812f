// The memory of Python's tensors, read without PyTorch's headers, which take a minute to compile.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sys/mman.h>
#include <unistd.h>

struct Span {
  char* data;
  size_t bytes;
};

// Takes over the reference.
inline size_t take_size(PyObject* number) {
  if (!number) return 0;
  const size_t value = PyLong_AsSize_t(number);
  Py_DECREF(number);
  return value;
}

// The memory of a list of contiguous tensors. Check PyErr_Occurred afterwards.
class Spans {
 public:
  static constexpr Py_ssize_t kFew = 64;

  explicit Spans(PyObject* tensors) : count(PyList_Size(tensors)) {
    static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
    static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");
    if (count > kFew && !(items = PyMem_New(Span, count))) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
      PyObject* tensor = PyList_GET_ITEM(tensors, i);
      items[i].bytes = take_size(PyObject_GetAttr(tensor, nbytes));
      if (PyErr_Occurred()) return;
      items[i].data = reinterpret_cast<char*>(take_size(PyObject_CallMethodNoArgs(tensor, data_ptr)));
      bytes += items[i].bytes;
    }
  }
  Spans(const Spans&) = delete;
  ~Spans() { if (items != few_) PyMem_Free(items); }

  // Faulting in a fresh mapping page by page costs more than filling it does.
  void expect_writes() const {
    constexpr size_t kFreshMapping = 32 << 20;  // glibc maps blocks of this size afresh every time
    if (bytes < kFreshMapping || PyErr_Occurred()) return;
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    for (const Span* span = items; span < items + count; span++)
      if (span->bytes >= kFreshMapping)
        madvise(reinterpret_cast<void*>(uintptr_t(span->data) & ~(page - 1)), span->bytes, MADV_HUGEPAGE);
  }

  const Py_ssize_t count;
  Span* items = few_;
  size_t bytes = 0;

 private:
  Span few_[kFew];
};
