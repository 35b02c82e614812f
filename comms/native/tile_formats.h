// Encodes and decodes one tile. `codecs/formats.py` describes its bytes and explains the constants,
// and `codecs/plain.py` has the same arithmetic, to the bit.
#pragma once
#include <algorithm>
#include <vector>

#include "fbgemm_kernels.h"
#include "floats.h"

constexpr size_t kTileRows = 64, kTileColumns = 256, kColumnMultiple = 8, kByteMultiple = 128;
constexpr size_t kGroups = 16, kRowGroups = 4;

constexpr size_t round_up(size_t number, size_t multiple) { return (number + multiple - 1) / multiple * multiple; }

// Loops over a row take `kGroups` values at a time, so a row of floats is padded to that.
template <class Step> inline void each_column(size_t columns, Step step) {
#pragma GCC unroll 2
  for (size_t first = 0; first < columns; first += kGroups) {
#pragma omp simd simdlen(kGroups)
    for (size_t group = 0; group < kGroups; group++) step(first + group);
  }
}

// The processor's widest vector. Only with these does the compiler keep maxima in registers.
#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Floats floats_at(const float* values) { return *reinterpret_cast<const Floats*>(values); }

// Writes the bits of each group's largest magnitude. `floats(c)` gives a vector from column `c` on.
template <class Source> inline void group_maxima(size_t columns, int32_t* maxima, Source floats) {
  Ints largest[kGroups / kLanes] = {};
#pragma GCC unroll 4
  for (size_t first = 0; first < columns; first += kGroups)
    for (size_t i = 0; i < kGroups / kLanes; i++) {
      const Ints bits = Ints(floats(first + i * kLanes)) & 0x7FFFFFFF;
      largest[i] = largest[i] > bits ? largest[i] : bits;
    }
  memcpy(maxima, largest, sizeof largest);
}

// A format's `encode` takes the rows of a tile. It often calls `meanwhile(count)`, with counts that
// add up to the tile's values.
// Its `decode` adds up the terms, and hands each row to `write(row, value_at)`.

template <int bits> class Quantized {
 public:
  Quantized(uintptr_t encoder, uintptr_t decoder) : fbgemm_(encoder, decoder) {}

  static size_t bytes(size_t rows, size_t columns) {
    return round_up(rows * columns * bits / 8 + columns + 2 * rows, kByteMultiple);
  }

  template <class Meanwhile>
  void encode(const float* const* values, size_t rows, size_t columns, float factor, char* out, Meanwhile meanwhile) {
    uint8_t* const scales = reinterpret_cast<uint8_t*>(out) + rows * columns * bits / 8;
    uint16_t* const peaks = reinterpret_cast<uint16_t*>(scales + columns);
    memset(out + bytes(rows, columns) - kByteMultiple, 0, kByteMultiple);

    // Each row's figure takes a long chain of dependent instructions. Those of a few rows can run
    // side by side, as long as nothing else comes between them.
    const size_t run_rows = std::min(kRun / columns, kTileRows);
    float figures[kTileRows];
    bool finite[kTileRows];
    float least_unit = 1 / as_float(kLeastTypical);
    alignas(64) int32_t relative[kRowGroups][kTileColumns] = {}, absolute[kTileColumns] = {};
    for (size_t first = 0; first < rows; first += run_rows) {
      const size_t last = std::min(first + run_rows, rows);
      for (size_t r = first; r < last; r++) {
        meanwhile(columns / 4);
        figures[r] = 1 / typical_size(values[r], columns, finite[r]);
      }
      for (size_t r = first; r < last; r++) {
        meanwhile(columns / 4);
        const float *const in = values[r], unit = figures[r];
        if (!finite[r]) continue;
        least_unit = std::min(least_unit, unit);
        each_column(columns, [&, group = relative[r % kRowGroups]](size_t c) {
          const int32_t size = magnitude(in[c]);
          absolute[c] = larger(absolute[c], size);
          group[c] = larger(group[c], as_bits(as_float(size) * unit));
        });
      }
    }

    alignas(64) float inverse[kTileColumns];
    alignas(64) uint8_t scale_bytes[kTileColumns];
    each_column(columns, [&](size_t c) {
      int32_t largest = 0, shared = kInfinity;
      for (size_t g = 0; g < kRowGroups; g++) largest = larger(largest, relative[g][c]);
      for (size_t g = 0; g < kRowGroups; g++) shared = smaller(shared, relative[g][c] ? relative[g][c] : largest);
      const int32_t cap = larger(larger(shared, kOne) + kDoubling, as_bits(as_float(absolute[c]) * least_unit));
      const int32_t byte = ((smaller(largest, cap) + (1 << kScaleShift) - 1) >> kScaleShift) - kLeastScale;
      scale_bytes[c] = byte < 0 ? 0 : byte > 255 ? 255 : byte;
      inverse[c] = 1 / scale_value(scale_bytes[c]);
    });
    memcpy(scales, scale_bytes, columns);

    for (size_t first = 0; first < rows; first += run_rows) {
      const size_t last = std::min(first + run_rows, rows);
      for (size_t r = first; r < last; r++) {
        meanwhile(columns / 4);
        const float* const in = values[r];
        alignas(64) int32_t tops[kGroups];
        group_maxima(columns, tops, [&](size_t c) { return floats_at(in + c) * floats_at(inverse + c); });
        const uint32_t rounded = (as_bits(as_float(top_of(tops)) * factor) + 0xFFFF) >> 16;
        const uint32_t peak = std::clamp(rounded, kLeastPeak, kLargestPeak);
        peaks[r] = finite[r] ? peak : kNanPeak;
        figures[r] = 1 / as_float(peak << 16) * (kLevels - 1) * factor;
      }
      for (size_t r = first; r < last; r++) {
        meanwhile(columns / 4);
        const float *const in = values[r], scale = figures[r];
        float* const staged = steps_ + (r - first) * columns;
        if (!finite[r]) std::fill_n(staged, columns, 0.0f);
        else each_column(columns, [&](size_t c) {
          const float steps = in[c] * inverse[c] * scale;
          staged[c] = steps < kLevels - 1 ? steps : kLevels - 1;
        });
      }
      fbgemm_.quantize(steps_, (last - first) * columns, out + first * columns * bits / 8);
    }
  }

  template <class Write> void decode(const std::vector<const char*>& terms, size_t rows, size_t columns, Write write) {
    const size_t codes = rows * columns * bits / 8, run_rows = kRun / columns;
    scales_.resize(terms.size());
    for (size_t t = 0; t < terms.size(); t++) {
      const uint8_t* __restrict bytes = reinterpret_cast<const uint8_t*>(terms[t]) + codes;
      float* __restrict scales = scales_[t].values;
      for (size_t c = 0; c < columns; c++) scales[c] = scale_value(bytes[c]);
    }
    for (size_t first = 0; first < rows; first += run_rows) {
      const size_t count = std::min(run_rows, rows - first);
      auto dequantize = [&](size_t t, float* steps) {
        const char* const run = terms[t] + first * columns * bits / 8;
        for (size_t i = 0; i < kRun * bits / 8; i += 64) __builtin_prefetch(run + 2048 + i);
        fbgemm_.dequantize(run, count * columns, steps);
      };
      auto row_of = [&](size_t t, const float* run, size_t r) {
        const uint16_t* const peaks = reinterpret_cast<const uint16_t*>(terms[t] + codes + columns);
        const float step = BFloat16::load(peaks[first + r]) * (1 / (kLevels - 1));
        return [step, steps = run + r * columns, scales = scales_[t].values](size_t c) { return steps[c] * step * scales[c]; };
      };
      dequantize(0, first_steps_);  // It waits there, so that two terms take one pass.
      if (terms.size() == 1)
        for (size_t r = 0; r < count; r++) write(first + r, row_of(0, first_steps_, r));
      for (size_t t = 1; t < terms.size(); t++) {
        dequantize(t, steps_);
        for (size_t r = 0; r < count; r++) {
          float* const total = total_ + r * round_up(columns, kGroups);
          auto add_to = [&, term = row_of(t, steps_, r)](auto before) {
            auto sum = [=](size_t c) { return before(c) + term(c); };
            if (t + 1 == terms.size()) write(first + r, sum);
            else each_column(columns, [&](size_t c) { total[c] = sum(c); });
          };
          t == 1 ? add_to(row_of(0, first_steps_, r)) : add_to([=](size_t c) { return total[c]; });
        }
      }
    }
  }

 private:
  static constexpr float kLevels = Fbgemm<bits>::kLevels;
  static constexpr size_t kRun = Fbgemm<bits>::kRun;
  static constexpr int32_t kInfinity = 0x7F800000, kGroupRange = 8 << 23, kLeastTypical = 1 << 23;
  static constexpr int32_t kOne = 127 << 23, kDoubling = 1 << 23;
  static constexpr int32_t kScaleShift = 20, kLeastScale = (127 - 22) << 3;
  static constexpr uint32_t kLeastPeak = (127 - 119) << 7, kLargestPeak = 0x7F7F, kNanPeak = 0x7FC0;

  static int32_t magnitude(float x) { return as_bits(x) & 0x7FFFFFFF; }
  static int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }
  static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }
  static float scale_value(uint8_t byte) { return as_float((byte + kLeastScale) << kScaleShift); }

  static int32_t top_of(const int32_t* groups) {
    int32_t top = 0;
#pragma omp simd simdlen(kGroups) reduction(max : top)
    for (size_t g = 0; g < kGroups; g++) top = larger(top, groups[g]);
    return top;
  }

  static float typical_size(const float* in, size_t columns, bool& finite) {
    alignas(64) int32_t groups[kGroups];
    group_maxima(columns, groups, [&](size_t c) { return floats_at(in + c); });
    const int32_t top = top_of(groups);
    uint32_t sum = 0, count = 0;
#pragma omp simd simdlen(kGroups) reduction(+ : sum, count)
    for (size_t g = 0; g < kGroups; g++) {
      const uint32_t term = uint32_t(larger(groups[g], top - kGroupRange)) / kGroups;
      sum += groups[g] ? term : 0;
      count += groups[g] != 0;
    }
    finite = top < kInfinity;
    const uint32_t mean = count == kGroups ? sum / kGroups : sum / std::max(count, 1u);  // A shift is quicker.
    return as_float(larger(mean * kGroups, kLeastTypical));
  }

  struct Row {
    alignas(64) float values[kTileColumns];
  };

  Fbgemm<bits> fbgemm_;
  std::vector<Row> scales_;  // of each term
  alignas(64) float steps_[Fbgemm<bits>::kRoom] = {};
  alignas(64) float first_steps_[Fbgemm<bits>::kRoom] = {};
  alignas(64) float total_[2 * kRun];
};

class Halved {
 public:
  static size_t bytes(size_t rows, size_t columns) { return round_up(2 * rows * columns, kByteMultiple); }

  template <class Meanwhile>
  void encode(const float* const* values, size_t rows, size_t columns, float factor, char* out, Meanwhile meanwhile) {
    memset(out + bytes(rows, columns) - kByteMultiple, 0, kByteMultiple);
    for (size_t r = 0; r < rows; r++) {
      meanwhile(columns);
      const float* __restrict in = values[r];
      uint16_t* __restrict row = reinterpret_cast<uint16_t*>(out) + r * columns;
#pragma omp simd simdlen(2 * kGroups)
      for (size_t c = 0; c < columns; c++) row[c] = BFloat16::store(in[c] * factor);
    }
  }

  template <class Write> void decode(const std::vector<const char*>& terms, size_t rows, size_t columns, Write write) {
    alignas(64) float total[kTileColumns] = {};
    for (size_t r = 0; r < rows; r++) {
      for (size_t t = 0; t < terms.size(); t++) {
        const uint16_t* __restrict row = reinterpret_cast<const uint16_t*>(terms[t]) + r * columns;
        for (size_t c = 0; c < columns; c += 32) __builtin_prefetch(row + 2048 + c);
#pragma omp simd simdlen(2 * kGroups)
        for (size_t c = 0; c < columns; c++) total[c] = t ? total[c] + BFloat16::load(row[c]) : BFloat16::load(row[c]);
      }
      write(r, [&](size_t c) { return total[c]; });
    }
  }
};
