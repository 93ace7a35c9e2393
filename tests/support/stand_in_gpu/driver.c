// Stands in for libcuda. It is compiled against NVIDIA's own header, which checks its signatures.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void (*on_load)(const void *image);
void (*on_launch)(const char *kernel, unsigned blocks, unsigned threads, unsigned shared, void **);
static int allowed_bytes[64], functions, poisoned;
static char names[64][64];
static __thread CUcontext current;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (getenv("STAND_IN_OLD_DRIVER")) return CUDA_ERROR_INVALID_IMAGE;
  on_load(image);
  *module = (CUmodule)names;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)names;
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)strcpy(names[functions++ % 64], name);
  return module == (CUmodule)names ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  allowed_bytes[((char *)function - names[0]) / 64] = value;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned across,
                        unsigned down, unsigned deep, unsigned shared, CUstream stream,
                        void **parameters, void **extra) {
  // The candidate that finds this file faults, and its context is lost for good.
  poisoned |= strcmp((char *)function, "tiny") && !unlink(getenv("STAND_IN_FAULT"));
  if (poisoned) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (current != (CUcontext)names) return CUDA_ERROR_INVALID_CONTEXT;
  if (y * z * down * deep != 1 || extra || stream != (CUstream)0x123456789a ||
      shared > allowed_bytes[((char *)function - names[0]) / 64])
    return CUDA_ERROR_INVALID_VALUE;
  on_launch((char *)function, x, across, shared, parameters);
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "invalid argument";
  return CUDA_SUCCESS;
}
