/* A stand-in for libcuda and libamdhip64. Each function has the vendor's prototype, and hands its
 * name and arguments to Python. With WITH_CUDA_H, NVIDIA's own header checks the prototypes. */

#include <stddef.h>
#include <stdint.h>

#ifdef WITH_CUDA_H
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUstreamCaptureMode;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
typedef unsigned long long CUdeviceptr;
typedef int CUtensorMapDataType, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
    CUtensorMapFloatOOBfill, CUjit_option;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef void CUtensorMap;
#endif

int (*hook)(const char *name, const uint64_t *arguments, size_t count);

#define W(x) ((uint64_t)(x))
#define PASS(...)                                       \
  {                                                     \
    uint64_t words[] = {__VA_ARGS__};                   \
    return hook(__func__, words, sizeof(words) / 8);    \
  }
#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz

CUresult cuInit(unsigned flags) PASS(flags)
CUresult cuDeviceGetCount(int *count) PASS(W(count))
CUresult cuDeviceGet(CUdevice *device, int number) PASS(W(device), number)
CUresult cuDeviceGetName(char *text, int room, CUdevice device) PASS(W(text), room, device)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
  PASS(W(value), which, device)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) PASS(W(context), device)
CUresult cuCtxPushCurrent_v2(CUcontext context) PASS(W(context))
CUresult cuCtxPopCurrent_v2(CUcontext *context) PASS(W(context))
CUresult cuCtxGetCurrent(CUcontext *context) PASS(W(context))
CUresult cuDriverGetVersion(int *version) PASS(W(version))
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values)
  PASS(W(module), W(image), count, W(options), W(values))
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
  PASS(W(function), W(module), W(name))
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value)
  PASS(W(function), which, value)
CUresult cuLaunchKernel(CUfunction function, SHAPE, unsigned shared, CUstream stream,
                        void **parameters, void **extra)
  PASS(W(function), gx, gy, gz, bx, by, bz, shared, W(stream), W(parameters), W(extra))
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) PASS(W(address), size)
CUresult cuMemFree_v2(CUdeviceptr address) PASS(address)
CUresult cuMemGetInfo_v2(size_t *free, size_t *total) PASS(W(free), W(total))
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
  PASS(to, W(from), size, W(stream))
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
  PASS(W(to), from, size, W(stream))
CUresult cuStreamSynchronize(CUstream stream) PASS(W(stream))
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) PASS(W(mode))
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *dims, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
  PASS(W(map), type, rank, W(address), W(dims), W(strides), W(box), W(steps), interleave, swizzle,
       promotion, fill)
CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = status ? "a planted failure" : "no error";
  return 0;
}

int hipInit(unsigned flags) PASS(flags)
int hipGetDeviceCount(int *count) PASS(W(count))
int hipDeviceGetName(char *text, int room, int device) PASS(W(text), room, device)
int hipGetDevicePropertiesR0600(void *properties, int device) PASS(W(properties), device)
int hipGetDevice(int *device) PASS(W(device))
int hipSetDevice(int device) PASS(device)
int hipModuleLoadData(void **module, const void *image) PASS(W(module), W(image))
int hipModuleGetFunction(void **function, void *module, const char *name)
  PASS(W(function), W(module), W(name))
int hipModuleLaunchKernel(void *function, SHAPE, unsigned shared, void *stream, void **parameters,
                          void **extra)
  PASS(W(function), gx, gy, gz, bx, by, bz, shared, W(stream), W(parameters), W(extra))
int hipMalloc(void **address, size_t size) PASS(W(address), size)
int hipFree(void *address) PASS(W(address))
int hipMemGetInfo(size_t *free, size_t *total) PASS(W(free), W(total))
int hipMemcpyHtoDAsync(void *to, void *from, size_t size, void *stream)
  PASS(W(to), W(from), size, W(stream))
int hipMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream)
  PASS(W(to), W(from), size, W(stream))
int hipStreamSynchronize(void *stream) PASS(W(stream))
int hipThreadExchangeStreamCaptureMode(int *mode) PASS(W(mode))
const char *hipGetErrorString(int status) { return status ? "a planted failure" : "no error"; }

#ifdef WITH_CUDA_H
_Static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == 75, "");
_Static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR == 76, "");
_Static_assert(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN == 97, "");
_Static_assert(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == 8, "");
_Static_assert(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == 16, "");
_Static_assert(CU_TENSOR_MAP_DATA_TYPE_UINT16 == 1 && CU_TENSOR_MAP_SWIZZLE_128B == 3, "");
_Static_assert(CU_TENSOR_MAP_L2_PROMOTION_L2_128B == 2 && sizeof(CUtensorMap) == 128, "");
_Static_assert(CU_STREAM_CAPTURE_MODE_RELAXED == 2, "");
_Static_assert(CUDA_ERROR_NO_DEVICE == 100 && CUDA_ERROR_UNSUPPORTED_PTX_VERSION == 222, "");
_Static_assert(CU_JIT_ERROR_LOG_BUFFER == 5 && CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES == 6, "");
#endif
