// Calls FBGEMM's row-wise ops on plain memory. They go through PyTorch's dispatcher, by its stable
// C interface, so that they need no Python and show in a profile.
#pragma once
#include <stdint.h>
#include <string.h>

extern "C" {
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_create_tensor_from_blob(void* data, int64_t dims, const int64_t* sizes,
                                           const int64_t* strides, int64_t offset, int32_t dtype,
                                           int32_t device_type, int32_t device_index, void** tensor);
int32_t aoti_torch_get_data_ptr(void* tensor, void** data);
int32_t aoti_torch_delete_tensor_object(void* tensor);
int32_t aoti_torch_call_dispatcher(const char* op, const char* overload, uint64_t* stack);
}

namespace fbgemm_ops {

struct Failed {
  const char* op;
};

// A tensor over the memory, as an argument. The call takes it over.
template <class T> uint64_t rows_at(const T* data, int64_t rows, int64_t columns) {
  const int64_t sizes[] = {rows, columns}, strides[] = {columns, 1};
  const int32_t dtype = sizeof(T) == 1 ? aoti_torch_dtype_uint8() : aoti_torch_dtype_float32();
  void* tensor;
  if (aoti_torch_create_tensor_from_blob(const_cast<T*>(data), 2, sizes, strides, 0, dtype,
                                         aoti_torch_device_type_cpu(), 0, &tensor))
    throw Failed{"from_blob"};
  return uintptr_t(tensor);
}

// Copies `bytes` of the op's result to `out`.
inline void call(const char* op, uint64_t* stack, void* out = nullptr, size_t bytes = 0) {
  if (aoti_torch_call_dispatcher(op, "", stack)) throw Failed{op};
  void *result = reinterpret_cast<void*>(stack[0]), *data;
  const bool failed = aoti_torch_get_data_ptr(result, &data);
  if (bytes && !failed) memcpy(out, data, bytes);
  aoti_torch_delete_tensor_object(result);
  if (failed) throw Failed{op};
}

// Only the 8-bit ops can write where they are told to.
template <int bits> void quantize(const float* in, int64_t rows, int64_t columns, char* out) {
  if (bits == 8) {
    uint64_t stack[] = {rows_at(out, rows, columns + 8), rows_at(in, rows, columns)};
    return call("fbgemm::FloatToFused8BitRowwiseQuantizedOut", stack);
  }
  uint64_t stack[] = {rows_at(in, rows, columns), bits};
  call("fbgemm::FloatToFusedNBitRowwiseQuantizedSBHalf", stack, out, rows * (columns / 2 + 4));
}

template <int bits> void dequantize(const char* in, int64_t rows, int64_t columns, float* out) {
  if (bits == 8) {
    uint64_t stack[] = {rows_at(out, rows, columns), rows_at(in, rows, columns + 8), true, true};
    return call("fbgemm::Fused8BitRowwiseQuantizedToFloatOut", stack);
  }
  uint64_t stack[] = {rows_at(in, rows, columns / 2 + 4), bits};
  call("fbgemm::FusedNBitRowwiseQuantizedSBHalfToFloat", stack, out, rows * columns * sizeof(float));
}

}  // namespace fbgemm_ops
