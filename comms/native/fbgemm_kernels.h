// Calls the row-wise kernels of FBGEMM's C++ library, whose addresses `comms/fbgemm.py` finds.
// Its PyTorch ops wrap the same kernels, but cost too much for runs that fit the first-level cache.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Turns counts of steps into codes and back, with a scale of one and a bias of `-kLevels`.
template <int bits> class Fbgemm {
 public:
  static constexpr float kLevels = 1 << (bits - 1);
  static constexpr size_t kRun = 1024;  // the most values in one call
  static constexpr size_t kVector = 32;  // FBGEMM's loops take this many values at a time.
  static constexpr size_t kRoom = kRun + kVector;  // what a buffer of values must hold

  Fbgemm(uintptr_t encoder, uintptr_t decoder) : encoder_(encoder), decoder_(decoder) {}

  // Puts both ends of the range behind the steps, whose count is a multiple of 8.
  // Only the AVX2 kernels take the range as an argument. The others find it there.
  void quantize(float* steps, size_t count, char* codes) {
    static constexpr float range[] = {-kLevels, kLevels - 1};
    for (size_t i = 0; i < kVector; i++) steps[count + i] = range[0];
    const int columns = count / kVector * kVector + kVector;
    steps[columns - 1] = range[1];
    if (bits == 8) reinterpret_cast<Encoder8*>(encoder_)(steps, 1, columns, row_, range);
    else reinterpret_cast<EncoderN*>(encoder_)(bits, steps, 1, columns, row_, range);
    memcpy(codes, row_, count * bits / 8);
  }

  void dequantize(const char* codes, size_t count, float* steps) {
    static constexpr float header8[] = {1, -kLevels};
    static constexpr uint16_t header4[] = {0x3C00, 0xC800};  // fp16 1 and -8
    const int bytes = count * bits / 8;
    memcpy(row_, codes, bytes);
    if (bits == 8) {
      memcpy(row_ + bytes, header8, sizeof header8);
      reinterpret_cast<Decoder8*>(decoder_)(row_, 1, bytes + sizeof header8, steps, true, true);
    } else {
      memcpy(row_ + bytes, header4, sizeof header4);
      reinterpret_cast<DecoderN*>(decoder_)(bits, row_, 1, bytes + sizeof header4, steps, true);
    }
  }

 private:
  // As in FBGEMM's QuantUtils.h.
  using Encoder8 = void(const float*, size_t rows, int columns, uint8_t*, const float* min_max);
  using EncoderN = void(int, const float*, size_t rows, int columns, uint8_t*, const float* min_max);
  using Decoder8 = void(const uint8_t*, size_t rows, int bytes, float*, bool header_last, bool fp32_header);
  using DecoderN = void(int, const uint8_t*, size_t rows, int bytes, float*, bool header_last);

  const uintptr_t encoder_, decoder_;
  alignas(64) uint8_t row_[kRoom + 8];  // one of FBGEMM's rows: codes, then a scale and a bias
};
