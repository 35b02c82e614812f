// The part of Inductor's cpp_prefix.h that most scalar kernels need, and their bindings' headers.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <sstream>

#include <ATen/NumericUtils.h>
#include <c10/util/BFloat16-math.h>
#include <c10/util/Exception.h>
#include <c10/util/TypeCast.h>
#include <c10/util/generic_math.h>

// Only functions that are left out here set the flag.
inline std::atomic<int>* inductor_cpu_integer_div_error_flag = nullptr;
inline void inductor_cpu_throw_if_integer_div_error(std::atomic<int>&) {}

// A long sum. Inductor's own adds it up in chunks to keep its precision; this one uses a double.
template <typename T, uint64_t kChunkSize>
struct CascadeSumHelper {
  explicit CascadeSumHelper(uint64_t = 0) {}
  double total = 0;
};

template <typename T, uint64_t kChunkSize>
T cascade_sum_combine(T& term, CascadeSumHelper<T, kChunkSize>* sum) {
  return sum->total += term;
}

template <typename T, uint64_t kChunkSize>
T cascade_sum_final(CascadeSumHelper<T, kChunkSize>* sum) {
  return sum->total;
}

template <typename T>
T max_propagate_nan(T a, T b) {
  return at::_isnan(a) || a > b ? a : b;
}

template <typename T>
T min_propagate_nan(T a, T b) {
  return at::_isnan(a) || a < b ? a : b;
}
