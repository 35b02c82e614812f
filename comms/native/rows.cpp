// The codecs on a CPU, in blocks of rows that stay in the cache. `codecs/formats.py` describes the
// rows, and `codecs/plain.py` has the same arithmetic, to the bit.
#include "tensors.h"

#include <float.h>
#include <math.h>
#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <memory>

#include "fbgemm_ops.h"
#include "floats.h"

namespace {

constexpr size_t kRow = 256;
// Two blocks of floats fit a core's second-level cache, and one drowns the cost of calling an op.
constexpr size_t kBlockRows = 128;
// Results from these sizes on are written past the cache. That gains a fifth on cold memory, and
// halves the speed on warm. Sums are mostly gradients, which nothing reads until the optimizer does.
constexpr size_t kUncachedBytes = 16 << 20, kUncachedSumBytes = 1 << 20;

struct Scratch {
  alignas(64) float rows[kBlockRows * (kRow + 8)];
  alignas(64) float total[kBlockRows * (kRow + 8)];
};

Scratch& scratch() {
  thread_local const auto mine = std::make_unique<Scratch>();
  return *mine;
}

// ---- Memory. Waiting for it takes longer than the arithmetic does.

// The processor's own prefetching stops at each page's end, and whenever FBGEMM works on a block.
inline void prefetch(const void* start, size_t ahead, size_t bytes) {
  for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(start) + ahead + i), 0, 2);
}

// A copy that does not first read what it overwrites, and leaves nothing in the cache.
inline void write_through(void* to, const void* from, size_t bytes) {
#if defined(__SSE2__)
  if (uintptr_t(to) % 16 == 0) {
    for (size_t i = 0; i < bytes / 16; i++)
      _mm_stream_si128(static_cast<__m128i*>(to) + i, static_cast<const __m128i*>(from)[i]);
    return;
  }
#endif
  memcpy(to, from, bytes);
}

// ---- Tensors, as a run of rows.

template <class Type> class Rows {
 public:
  using Stored = typename Type::Stored;

  Rows(const Spans& tensors, size_t parts) : tensors_(tensors), parts_(parts) {}

  size_t count() const {
    size_t rows = 0;
    for (Py_ssize_t i = 0; i < tensors_.count; i++) rows += (piece_length(i) + kRow - 1) / kRow;
    return rows * parts_;
  }

  // The next row, padded with zeros. Past the end there are only zeros.
  const float* read() {
    const auto [values, length] = next();
    prefetch(values, 4096, length * sizeof(Stored));
    if constexpr (sizeof(Stored) == sizeof(float))
      if (length == kRow) return values;
    for (size_t i = 0; i < length; i++) widened_[i] = Type::load(values[i]);
    std::fill(widened_ + length, widened_ + kRow, 0.0f);
    return widened_;
  }

  template <class Value> void write(Value value_at, size_t uncached_bytes) {
    alignas(64) Stored row[kRow];
    for (size_t i = 0; i < kRow; i++) row[i] = Type::store(value_at(i));
    const auto [out, length] = next();
    if (length == kRow && tensors_.bytes >= uncached_bytes) write_through(out, row, sizeof row);
    else memcpy(out, row, length * sizeof(Stored));
  }

 private:
  size_t piece_length(size_t index) const { return tensors_.items[index].bytes / sizeof(Stored) / parts_; }

  std::pair<Stored*, size_t> next() {
    for (; !left_ && piece_ < parts_ * tensors_.count; piece_++) {
      const size_t index = piece_ % tensors_.count, part = piece_ / tensors_.count;
      left_ = piece_length(index);
      at_ = reinterpret_cast<Stored*>(tensors_.items[index].data) + part * left_;
    }
    const size_t length = std::min(left_, kRow);
    left_ -= length, at_ += length;
    return {at_ - length, length};
  }

  const Spans& tensors_;
  const size_t parts_;
  size_t piece_ = 0, left_ = 0;
  Stored* at_ = nullptr;
  alignas(64) float widened_[kRow];
};

// ---- The formats. Each encodes a block from `next_row()`, and decodes one with `kColumns` a row.

template <int bits> struct Quantized {
  static constexpr size_t kBytes = kRow * bits / 8 + 8, kColumns = bits == 8 ? kRow : kRow + 8;
  static constexpr float kLevels = 1 << (bits - 1);

  // Writes the row in units of its step, which it returns.
  static float normalize(const float* __restrict in, float* __restrict out) {
    // Magnitudes order like their bits, with NaN on top, and an integer maximum vectorizes.
    int32_t top = 0;
    for (size_t i = 0; i < kRow; i++) top = std::max(top, int32_t(as_bits(in[i]) & 0x7FFFFFFF));
    if (top >= 0x7F800000) return std::fill_n(out, kRow, 0.0f), NAN;
    const float step = std::max(as_float(top) * (1 / (kLevels - 1)), FLT_MIN), scale = 1 / step;
    for (size_t i = 0; i < kRow; i++) {
      const float steps = in[i] * scale;
      out[i] = steps < kLevels - 1 ? steps : kLevels - 1;
    }
    return step;
  }

  template <class Source> static void encode(Source next_row, size_t rows, float factor, char* out) {
    float steps[kBlockRows], *const staged = scratch().rows;
    uint8_t lent[kBlockRows][2];
    for (size_t r = 0; r < rows; r++) {
      float* row = staged + r * kColumns;
      steps[r] = normalize(next_row(), row) * factor;
      if (bits == 8) {
        for (int i : {0, 1}) lent[r][i] = uint8_t(nearbyintf(row[i] + kLevels));
        row[0] = -kLevels, row[1] = kLevels - 1;
      } else {
        for (size_t i = 0; i < 8; i++) row[kRow + i] = i ? kLevels - 1 : -kLevels;
      }
    }
    fbgemm_ops::quantize<bits>(staged, rows, kColumns, out);
    for (size_t r = 0; r < rows; r++, out += kBytes) {
      const float header[] = {steps[r], isnan(steps[r]) ? NAN : steps[r] * -kLevels};
      memcpy(out + kBytes - 8, header, bits == 8 ? 8 : 4);
      if (bits == 8) memcpy(out, lent[r], 2);
    }
  }

  static void decode(const char* in, size_t rows, float* out) {
    fbgemm_ops::dequantize<bits>(in, rows, kColumns, out);
    for (size_t r = 0; bits == 4 && r < rows; r++) {
      float step;
      memcpy(&step, in + r * kBytes + kRow / 2, 4);
      for (size_t i = 0; i < kRow; i++) out[r * kColumns + i] *= step;
    }
  }
};

struct Halved {
  static constexpr size_t kBytes = 2 * kRow, kColumns = kRow;

  template <class Source> static void encode(Source next_row, size_t rows, float factor, char* out) {
    for (size_t r = 0; r < rows; r++) {
      const float* __restrict in = next_row();
      uint16_t* __restrict row = reinterpret_cast<uint16_t*>(out) + r * kRow;
      for (size_t i = 0; i < kRow; i++) row[i] = BFloat16::store(in[i] * factor);
    }
  }

  static void decode(const char* in, size_t rows, float* __restrict out) {
    const uint16_t* values = reinterpret_cast<const uint16_t*>(in);
    for (size_t i = 0; i < rows * kRow; i++) out[i] = BFloat16::load(values[i]);
  }
};

// ---- Whole buckets.

template <class Step> void in_blocks(size_t rows, Step step) {
  for (size_t first = 0; first < rows; first += kBlockRows) step(first, std::min(kBlockRows, rows - first));
}

// A block of the sum of the first `count` terms, in `scratch().total`.
template <class Format> const float* add_up(const Spans& terms, size_t count, size_t first, size_t rows) {
  float *const __restrict total = scratch().total, *const __restrict term = scratch().rows;
  for (size_t t = 0; t < count; t++) {
    Format::decode(terms.items[t].data + first * Format::kBytes, rows, t ? term : total);
    if (t)
      for (size_t i = 0; i < rows * Format::kColumns; i++) total[i] += term[i];
  }
  return total;
}

template <class Format, class Type> void encode(Rows<Type> values, float factor, Span out) {
  in_blocks(out.bytes / Format::kBytes, [&](size_t first, size_t rows) {
    Format::encode([&] { return values.read(); }, rows, factor, out.data + first * Format::kBytes);
  });
}

template <class Format> void recode(const Spans& terms, Span out) {
  in_blocks(out.bytes / Format::kBytes, [&](size_t first, size_t rows) {
    const float* total = add_up<Format>(terms, terms.count, first, rows);
    size_t r = 0;
    Format::encode([&] { return total + r++ * Format::kColumns; }, rows, 1, out.data + first * Format::kBytes);
  });
}

// The last term is added on the way out.
template <class Format, class Type> void decode(const Spans& terms, Rows<Type> outputs) {
  in_blocks(outputs.count(), [&](size_t first, size_t rows) {
    const float* total = add_up<Format>(terms, terms.count - 1, first, rows);
    float* last = scratch().rows;
    Format::decode(terms.items[terms.count - 1].data + first * Format::kBytes, rows, last);
    for (size_t r = 0; r < rows; r++, total += Format::kColumns, last += Format::kColumns) {
      for (Py_ssize_t t = 0; t < terms.count; t++)
        prefetch(terms.items[t].data, (first + rows + r) * Format::kBytes, Format::kBytes);
      if (terms.count == 1) outputs.write([&](size_t i) { return last[i]; }, kUncachedBytes);
      else outputs.write([&](size_t i) { return total[i] + last[i]; }, kUncachedSumBytes);
    }
  });
#if defined(__SSE2__)
  _mm_sfence();  // Only this orders `write_through` before what other threads see next.
#endif
}

// ---- The Python interface.

struct TooShort {};

void require_rows(const Spans& encoded, size_t bytes) {
  if (!encoded.count) throw TooShort{};
  for (Py_ssize_t i = 0; i < encoded.count; i++)
    if (encoded.items[i].bytes < bytes) throw TooShort{};
}

// Calls work(format, type) without the GIL. `dtype` counts as `DTYPES` in formats.py does.
template <class Work> PyObject* run(int bits, int dtype, Work work) {
  if (PyErr_Occurred()) return nullptr;
  auto with_type = [&](auto format) {
    dtype == 0 ? work(format, Plain<float>()) : dtype == 1 ? work(format, Float16()) : work(format, BFloat16());
  };
  PyThreadState* thread = PyEval_SaveThread();
  const char* failed = nullptr;
  try {
    bits == 8 ? with_type(Quantized<8>()) : bits == 4 ? with_type(Quantized<4>()) : with_type(Halved());
  } catch (const fbgemm_ops::Failed& failure) {
    failed = failure.op;
  } catch (const TooShort&) {
    failed = "the check that there are rows for all values";
  } catch (const std::bad_alloc&) {
    failed = "an allocation";
  }
  PyEval_RestoreThread(thread);
  if (failed) return PyErr_Format(PyExc_RuntimeError, "in a codec, %s failed", failed);
  Py_RETURN_NONE;
}

// encode(bits, tensors, dtype, parts, [encoded], factor)
PyObject* encode_tensors(PyObject*, PyObject* args) {
  int bits, dtype, parts;
  float factor;
  PyObject *tensors, *encoded;
  if (!PyArg_ParseTuple(args, "iOiiOf", &bits, &tensors, &dtype, &parts, &encoded, &factor)) return nullptr;
  const Spans in(tensors), out(encoded);
  out.expect_writes();
  return run(bits, dtype, [&](auto format, auto type) {
    const Rows<decltype(type)> values(in, parts);
    require_rows(out, values.count() * format.kBytes);
    encode<decltype(format)>(values, factor, out.items[0]);
  });
}

// recode(bits, terms, [encoded])
PyObject* recode_terms(PyObject*, PyObject* args) {
  int bits;
  PyObject *terms, *encoded;
  if (!PyArg_ParseTuple(args, "iOO", &bits, &terms, &encoded)) return nullptr;
  const Spans in(terms), out(encoded);
  return run(bits, 0, [&](auto format, auto) {
    require_rows(in, out.bytes);
    recode<decltype(format)>(in, out.items[0]);
  });
}

// decode(bits, outputs, dtype, parts, terms)
PyObject* decode_terms(PyObject*, PyObject* args) {
  int bits, dtype, parts;
  PyObject *tensors, *terms;
  if (!PyArg_ParseTuple(args, "iOiiO", &bits, &tensors, &dtype, &parts, &terms)) return nullptr;
  const Spans in(terms), out(tensors);
  out.expect_writes();
  return run(bits, dtype, [&](auto format, auto type) {
    const Rows<decltype(type)> outputs(out, parts);
    require_rows(in, outputs.count() * format.kBytes);
    decode<decltype(format)>(in, outputs);
  });
}

PyMethodDef methods[] = {{"encode", encode_tensors, METH_VARARGS, nullptr},
                         {"recode", recode_terms, METH_VARARGS, nullptr},
                         {"decode", decode_terms, METH_VARARGS, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "disthooks_rows", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_disthooks_rows() { return PyModule_Create(&module); }
