// How each type is widened for arithmetic, and rounded back.
#pragma once
#include <stdint.h>
#include <string.h>

inline float as_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
inline uint32_t as_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

template <class T> struct Plain {
  using Stored = T;
  using Wide = T;
  static T load(T x) { return x; }
  static T store(T x) { return x; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static float load(uint16_t x) { return as_float(uint32_t(x) << 16); }
  static uint16_t store(float x) {
    const uint32_t bits = as_bits(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
};

// In integer arithmetic, which every compiler has and vectorizes.
struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static float load(uint16_t x) {
    uint32_t sign = uint32_t(x & 0x8000) << 16, rest = x & 0x7FFF;
    uint32_t normal = (rest << 13) + (rest >= 0x7C00 ? 0x70000000 : 0x38000000);
    return as_float(sign | (rest < 0x400 ? as_bits(float(int32_t(rest)) * 0x1p-24f) : normal));
  }
  static uint16_t store(float x) {
    uint32_t sign = (as_bits(x) >> 16) & 0x8000, rest = as_bits(x) & 0x7FFFFFFF;
    uint32_t normal = (rest - 0x38000000 + 0xFFF + ((rest >> 13) & 1)) >> 13;
    uint32_t subnormal = as_bits(as_float(rest) + 0.5f) - 0x3F000000;
    uint32_t beyond = rest > 0x7F800000 ? 0x7E00 : 0x7C00;
    return sign | (rest >= 0x47800000 ? beyond : rest < 0x38800000 ? subnormal : normal);
  }
};
