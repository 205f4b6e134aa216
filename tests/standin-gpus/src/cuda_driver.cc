// The few calls of the CUDA driver that torch and whyhang make.

#include <dlfcn.h>

#include "api.h"
#include "cuda_devices.h"
#include "cuda_errors.h"
#include "hardware.h"
#include "host.h"

// A CUcontext. It is its device's number plus one, so that null means none.
using ContextHandle = intptr_t;
constexpr ContextHandle NO_CONTEXT = 0;

ALWAYS_SUCCEEDS(cuInit)

API int cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return SUCCESS;
}

API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return SUCCESS;
}

API int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

API int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context(device);
  return SUCCESS;
}

API int cuDevicePrimaryCtxRetain(ContextHandle* handle, int device) {
  context_of(device);
  *handle = device + 1;
  return SUCCESS;
}

API int cuCtxGetCurrent(ContextHandle* handle) {
  *handle = has_context(current_device) ? current_device + 1 : NO_CONTEXT;
  return SUCCESS;
}

API int cuCtxSetCurrent(ContextHandle handle) {
  if (handle == NO_CONTEXT) {
    return SUCCESS;
  }
  return cudaSetDevice(handle - 1);
}

static int unsupported_driver_call() {
  return CUDA_NOT_SUPPORTED;
}

// Torch looks up many more calls than it makes. So every look-up succeeds, and a call that is missing fails when made.
API int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/, uint64_t /*flags*/,
                                         int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) {
    *function = reinterpret_cast<void*>(unsupported_driver_call);
  }
  if (status) {
    *status = SUCCESS;
  }
  return SUCCESS;
}
