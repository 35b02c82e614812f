// The work around FBGEMM's codecs, for float32 on a CPU. It gives the bits of the PyTorch code that
// other devices run, in fewer passes. Tensors are given by address.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <stdint.h>
#include <string.h>

namespace {

constexpr size_t kRow = 256, kMargin = 8;

inline float normalize_row(const float* __restrict in, float* __restrict out, float levels) {
  // Magnitudes order like their bits, with NaN on top, and an integer maximum vectorizes.
  int32_t top = 0;
  for (size_t i = 0; i < kRow; i++) {
    int32_t bits;
    memcpy(&bits, in + i, 4);
    bits &= 0x7FFFFFFF;
    top = bits > top ? bits : top;
  }
  float peak;
  memcpy(&peak, &top, 4);
  float step = peak / (levels - 1);
  if (step < FLT_MIN) step = FLT_MIN;
  const float scale = 1 / step;
  for (size_t i = 0; i < kRow; i++) out[i] = in[i] * scale;
  for (size_t i = 0; i < kMargin; i++) out[kRow + i] = i ? levels - 1 : -levels;
  return step;
}

// normalize(values, count, rows, steps, levels)
PyObject* normalize(PyObject*, PyObject* args) {
  unsigned long long values, count, rows, steps;
  float levels;
  if (!PyArg_ParseTuple(args, "KKKKf", &values, &count, &rows, &steps, &levels)) return nullptr;
  const float* in = reinterpret_cast<const float*>(values);
  float *out = reinterpret_cast<float*>(rows), *step = reinterpret_cast<float*>(steps);
  Py_BEGIN_ALLOW_THREADS
  for (; count >= kRow; count -= kRow, in += kRow, out += kRow + kMargin)
    *step++ = normalize_row(in, out, levels);
  if (count) {
    float last[kRow] = {};
    memcpy(last, in, count * sizeof(float));
    *step = normalize_row(last, out, levels);
  }
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

// pack(codes, steps, rows, out, factor): each row's 8-bit codes, then its true scale and bias.
PyObject* pack(PyObject*, PyObject* args) {
  unsigned long long codes, steps, rows, packed;
  float factor;
  if (!PyArg_ParseTuple(args, "KKKKf", &codes, &steps, &rows, &packed, &factor)) return nullptr;
  const char* in = reinterpret_cast<const char*>(codes);
  char* out = reinterpret_cast<char*>(packed);
  for (size_t row = 0; row < rows; row++, in += kRow + kMargin + 8, out += kRow + 8) {
    const float scale = reinterpret_cast<const float*>(steps)[row] * factor;
    const float header[] = {scale, scale * -128};
    memcpy(out, in, kRow);
    memcpy(out + kRow, header, 8);
  }
  Py_RETURN_NONE;
}

// add(out, count, first, second)
PyObject* add(PyObject*, PyObject* args) {
  unsigned long long out, count, first, second;
  if (!PyArg_ParseTuple(args, "KKKK", &out, &count, &first, &second)) return nullptr;
  const float *a = reinterpret_cast<const float*>(first), *b = reinterpret_cast<float*>(second);
  for (size_t i = 0; i < count; i++) reinterpret_cast<float*>(out)[i] = a[i] + b[i];
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"normalize", normalize, METH_VARARGS, nullptr},
                         {"pack", pack, METH_VARARGS, nullptr},
                         {"add", add, METH_VARARGS, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "disthooks_rows", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_disthooks_rows() { return PyModule_Create(&module); }
