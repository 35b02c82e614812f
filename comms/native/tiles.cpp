// The codecs on a CPU. This file walks through a bucket's tiles, as `codecs/tiling.py` lays them
// out, and moves their values. Each is read from memory once, or written to it once.
#include "tensors.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <memory>

#include "tile_formats.h"

namespace {

// Results from these sizes on are written past the cache. That gains a fifth on cold memory, and
// halves the speed on warm. Sums are mostly gradients, which nothing reads until the optimizer does.
constexpr size_t kUncachedBytes = 16 << 20, kUncachedSumBytes = 1 << 20;

// ---- Where the tiles are.

// One matrix of one part. It has no data where only packets are read and written.
struct Matrix {
  char* data;
  size_t length, width;
};

struct Tile {
  const Matrix* matrix;
  size_t start, rows, width;  // `start` counts the matrix's values.

  size_t columns() const { return round_up(width, kColumnMultiple); }

  // A row's values within the matrix, and their number. The last row may lack some.
  template <class Stored> std::pair<Stored*, size_t> row(size_t r) const {
    const size_t first = std::min(start + r * matrix->width, matrix->length);
    return {reinterpret_cast<Stored*>(matrix->data) + first, std::min(width, matrix->length - first)};
  }
};

template <class Step> void each_tile(const std::vector<Matrix>& matrices, Step step) {
  for (const Matrix& matrix : matrices) {
    const size_t height = (matrix.length + matrix.width - 1) / matrix.width;
    for (size_t row = 0; row < height; row += kTileRows)
      for (size_t column = 0; column < matrix.width; column += kTileColumns)
        step(Tile{&matrix, row * matrix.width + column, std::min(kTileRows, height - row),
                  std::min(kTileColumns, matrix.width - column)});
  }
}

struct TooShort {};

// Hands out the bytes of packets, tile after tile.
class Cursor {
 public:
  explicit Cursor(const Spans& packets) : packets_(packets), places_(packets.count) {
    if (!packets.count) throw TooShort{};
  }

  const std::vector<const char*>& read(size_t bytes) {
    for (Py_ssize_t i = 0; i < packets_.count; i++) {
      if (used_ + bytes > packets_.items[i].bytes) throw TooShort{};
      places_[i] = packets_.items[i].data + used_;
    }
    used_ += bytes;
    return places_;
  }

  char* write(size_t bytes) { return const_cast<char*>(read(bytes)[0]); }

 private:
  const Spans& packets_;
  std::vector<const char*> places_;
  size_t used_ = 0;
};

// ---- Memory. Waiting for it takes longer than the arithmetic does.

// Gives a function that fetches the next `count` values into the cache, a band of tiles ahead of
// this tile. It goes in the order of memory, as fetching a tile's scattered rows gains nothing.
template <class Stored> auto prefetcher(const Tile& tile, const Matrix& last) {
  const Matrix* matrix = tile.matrix;
  const size_t column = tile.start % matrix->width;
  size_t start = tile.start - column + tile.rows * (matrix->width + column);
  while (start >= matrix->length && matrix != &last) start -= matrix++->length;
  return [ahead = uintptr_t(matrix->data) + start * sizeof(Stored)](size_t count) mutable {
    const uintptr_t end = ahead + count * sizeof(Stored);
    for (; ahead < end; ahead += 64) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    ahead = end;
  };
}

// Writes `value_at` of each column without first reading what it overwrites, and leaves nothing in
// the cache. A few values go at a time, so that the arithmetic runs while they are on their way.
template <class Stored, class Source> bool write_through(Stored* row, size_t length, Source value_at) {
#if defined(__SSE2__)
  if (uintptr_t(row) % 16 || length % kGroups) return false;
  for (size_t first = 0; first < length; first += kGroups) {
    alignas(64) Stored some[kGroups];
    each_column(kGroups, [&](size_t c) { some[c] = value_at(first + c); });
    for (size_t i = 0; i < sizeof some / 16; i++)
      _mm_stream_si128(reinterpret_cast<__m128i*>(row + first) + i, reinterpret_cast<const __m128i*>(some)[i]);
  }
  return true;
#else
  return false;
#endif
}

// A tile's values as floats, where they are not in a tensor in that form.
float* scratch_row(size_t r) {
  struct Scratch {
    alignas(64) float rows[kTileRows][kTileColumns];
  };
  thread_local const auto mine = std::make_unique<Scratch>();
  return mine->rows[r];
}

// ---- Whole buckets.

template <class Type, class Format> void encode(Format& format, const std::vector<Matrix>& matrices, float factor, Cursor out) {
  using Stored = typename Type::Stored;
  float* const scratch = scratch_row(0);
  each_tile(matrices, [&](const Tile& tile) {
    const float* rows[kTileRows];
    const size_t padded = round_up(tile.width, kGroups);
    for (size_t r = 0; r < tile.rows; r++) {
      const auto [values, length] = tile.row<Stored>(r);
      if constexpr (sizeof(Stored) == sizeof(float))
        if (rows[r] = values; length == padded) continue;
      float* const widened = scratch + r * kTileColumns;
      for (size_t c = 0; c < length; c++) widened[c] = Type::load(values[c]);
      std::fill(widened + length, widened + padded, 0.0f);
      rows[r] = widened;
    }
    char* const bytes = out.write(Format::bytes(tile.rows, tile.columns()));
    format.encode(rows, tile.rows, tile.columns(), factor, bytes, prefetcher<Stored>(tile, matrices.back()));
  });
}

template <class Format> void recode(Format& format, const std::vector<Matrix>& matrices, size_t first, size_t last, Cursor terms, Cursor out) {
  float* rows[kTileRows];
  for (size_t r = 0; r < kTileRows; r++) rows[r] = scratch_row(r);
  size_t number = 0;
  each_tile(matrices, [&](const Tile& tile) {
    if (const size_t own = number++; own < first || own >= last) return;
    const size_t columns = tile.columns(), bytes = Format::bytes(tile.rows, columns);
    format.decode(terms.read(bytes), tile.rows, columns, [&](size_t r, auto value_at) {
      float* const row = rows[r];
      each_column(columns, [&](size_t c) { row[c] = value_at(c); });
      std::fill(row + columns, row + round_up(columns, kGroups), 0.0f);
    });
    format.encode(rows, tile.rows, columns, 1, out.write(bytes), [](size_t) {});
  });
}

template <class Type, class Format> void decode(Format& format, const std::vector<Matrix>& matrices, Cursor terms, bool uncached, bool adds) {
  using Stored = typename Type::Stored;
  each_tile(matrices, [&](const Tile& tile) {
    const size_t columns = tile.columns();
    auto fetch_ahead = prefetcher<Stored>(tile, matrices.back());
    format.decode(terms.read(Format::bytes(tile.rows, columns)), tile.rows, columns, [&](size_t r, auto value_at) {
      const auto [values, length] = tile.row<Stored>(r);
      auto stored_at = [=](size_t c) { return Type::store(value_at(c)); };
      if (adds) {
        alignas(64) Stored change[kTileColumns];
        each_column(length, [&](size_t c) { change[c] = stored_at(c); });
        Stored* const row = values;
        for (size_t c = 0, end = length; c < end; c++) row[c] = Type::store(Type::load(row[c]) + Type::load(change[c]));
        return fetch_ahead(tile.width);
      }
      if (uncached && write_through(values, length, stored_at)) return;
      alignas(64) Stored spare[kTileColumns];
      Stored* const row = length % kGroups ? spare : values;
      each_column(length, [&](size_t c) { row[c] = stored_at(c); });
      if (row == spare) memcpy(values, spare, length * sizeof(Stored));
    });
  });
#if defined(__SSE2__)
  _mm_sfence();  // Only this orders `write_through` before what other threads see next.
#endif
}

// ---- The Python interface.

struct Codec {
  int bits;
  unsigned long long encoder, decoder;
};

// Takes a tuple of (length, width).
std::vector<Matrix> read_matrices(PyObject* tuple) {
  std::vector<Matrix> matrices;
  for (Py_ssize_t i = 0, length, width; i < PyTuple_Size(tuple) && !PyErr_Occurred(); i++)
    if (PyArg_ParseTuple(PyTuple_GET_ITEM(tuple, i), "nn", &length, &width))
      matrices.push_back({nullptr, size_t(length), size_t(width)});
  return matrices;
}

// Tensors, with the number of their parts, and the values from one part of each to the next.
struct Values {
  PyObject *tensors, *strides;
  int dtype, parts;  // `dtype` counts as `DTYPES` in formats.py does.

  // The matrices of all parts, in the order in which they travel.
  std::vector<Matrix> place(const std::vector<Matrix>& matrices, const Spans& spans) const {
    const size_t itemsize = dtype ? 2 : 4;
    bool fit = Py_ssize_t(matrices.size()) == spans.count && PyList_Size(strides) == spans.count;
    std::vector<Matrix> placed;
    for (int part = 0; part < parts && !PyErr_Occurred(); part++)
      for (Py_ssize_t i = 0; fit && i < spans.count; i++) {
        fit = spans.items[i].bytes == matrices[i].length * parts * itemsize;
        placed.push_back(matrices[i]);
        placed.back().data = spans.items[i].data + part * PyLong_AsSize_t(PyList_GET_ITEM(strides, i)) * itemsize;
      }
    if (!fit) PyErr_SetString(PyExc_ValueError, "in a codec, the tensors do not fit their tiling");
    return placed;
  }

  template <class Work> void with_type(Work work) const {
    dtype == 0 ? work(Plain<float>()) : dtype == 1 ? work(Float16()) : work(BFloat16());
  }
};

// Calls work(format) without the GIL.
template <class Work> PyObject* run(const Codec& codec, Work work) {
  if (PyErr_Occurred()) return nullptr;
  PyThreadState* thread = PyEval_SaveThread();
  const char* failure = nullptr;
  try {
    if (codec.bits == 8) work(Quantized<8>(codec.encoder, codec.decoder));
    else if (codec.bits == 4) work(Quantized<4>(codec.encoder, codec.decoder));
    else work(Halved());
  } catch (const TooShort&) {
    failure = "a packet is shorter than its tiles";
  } catch (const std::bad_alloc&) {
    failure = "an allocation failed";
  }
  PyEval_RestoreThread(thread);
  if (failure) return PyErr_Format(PyExc_RuntimeError, "in a codec, %s", failure);
  Py_RETURN_NONE;
}

// encode(codec, matrices, values, [packet], factor)
PyObject* encode_tensors(PyObject*, PyObject* args) {
  Codec codec;
  Values values;
  PyObject *matrices, *packet;
  float factor;
  if (!PyArg_ParseTuple(args, "(iKK)O(OiiO)Of", &codec.bits, &codec.encoder, &codec.decoder, &matrices,
                        &values.tensors, &values.dtype, &values.parts, &values.strides, &packet, &factor))
    return nullptr;
  const Spans in(values.tensors), out(packet);
  const auto placed = values.place(read_matrices(matrices), in);
  out.expect_writes();
  return run(codec, [&](auto&& format) {
    values.with_type([&](auto type) { encode<decltype(type)>(format, placed, factor, Cursor(out)); });
  });
}

// recode(codec, matrices, (first tile, end), terms, [total])
PyObject* recode_terms(PyObject*, PyObject* args) {
  Codec codec;
  PyObject *matrices, *terms, *total;
  Py_ssize_t first, last;
  if (!PyArg_ParseTuple(args, "(iKK)O(nn)OO", &codec.bits, &codec.encoder, &codec.decoder, &matrices, &first,
                        &last, &terms, &total))
    return nullptr;
  const Spans in(terms), out(total);
  const auto all = read_matrices(matrices);
  return run(codec, [&](auto&& format) { recode(format, all, first, last, Cursor(in), Cursor(out)); });
}

// decode(codec, matrices, values, terms, whether to add to the values)
PyObject* decode_terms(PyObject*, PyObject* args) {
  Codec codec;
  Values values;
  PyObject *matrices, *terms;
  int adds;
  if (!PyArg_ParseTuple(args, "(iKK)O(OiiO)Op", &codec.bits, &codec.encoder, &codec.decoder, &matrices,
                        &values.tensors, &values.dtype, &values.parts, &values.strides, &terms, &adds))
    return nullptr;
  const Spans in(terms), out(values.tensors);
  const auto placed = values.place(read_matrices(matrices), out);
  out.expect_writes();
  const bool uncached = out.bytes >= (in.count > 1 ? kUncachedSumBytes : kUncachedBytes);
  return run(codec, [&](auto&& format) {
    values.with_type([&](auto type) { decode<decltype(type)>(format, placed, Cursor(in), uncached, adds); });
  });
}

PyMethodDef methods[] = {{"encode", encode_tensors, METH_VARARGS, nullptr},
                         {"recode", recode_terms, METH_VARARGS, nullptr},
                         {"decode", decode_terms, METH_VARARGS, nullptr},
                         {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "disthooks_tiles", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_disthooks_tiles() { return PyModule_Create(&module); }
