// The CUDA runtime: which devices there are, and what they can do.

#include "cuda_devices.h"

#include <cstdio>
#include <cstring>

#include "cuda_errors.h"
#include "hardware.h"
#include "host.h"
#include "settings.h"

// The size of cudaDeviceProp and the offsets of its fields, which are the same in CUDA 13.0 and 13.2.
constexpr size_t PROPERTIES_BYTES = 1008;
constexpr size_t UUID_OFFSET = 256;
constexpr size_t TOTAL_MEMORY_OFFSET = 288;
constexpr size_t PCI_BUS_OFFSET = 568;

struct IntegerProperty {
  size_t offset;
  int value;
};

constexpr IntegerProperty INTEGER_PROPERTIES[] = {
    {296, SHARED_BYTES_PER_BLOCK},      // sharedMemPerBlock
    {304, 65536},                       // regsPerBlock
    {308, WARP_SIZE},                   // warpSize
    {320, THREADS_PER_BLOCK},           // maxThreadsPerBlock
    {324, THREADS_PER_BLOCK},           // maxThreadsDim[0]
    {328, THREADS_PER_BLOCK},           // maxThreadsDim[1]
    {332, 64},                          // maxThreadsDim[2]
    {336, INT32_MAX},                   // maxGridSize[0]
    {340, 65535},                       // maxGridSize[1]
    {344, 65535},                       // maxGridSize[2]
    {360, CAPABILITY_MAJOR},            // major
    {364, CAPABILITY_MINOR},            // minor
    {384, MULTIPROCESSORS},             // multiProcessorCount
    {588, 1},                           // unifiedAddressing
    {596, 50 << 20},                    // l2CacheSize
    {604, THREADS_PER_MULTIPROCESSOR},  // maxThreadsPerMultiProcessor
    {624, 233472},                      // sharedMemPerMultiprocessor
    {632, 65536},                       // regsPerMultiprocessor
    {672, 232448},                      // sharedMemPerBlockOptin
    {688, 32},                          // maxBlocksPerMultiProcessor
};

struct DeviceAttribute {
  int number;  // In cudaDeviceAttr, as of CUDA 13.
  int value;
};

// Any other attribute reads as 0.
constexpr DeviceAttribute DEVICE_ATTRIBUTES[] = {
    {1, THREADS_PER_BLOCK},            // cudaDevAttrMaxThreadsPerBlock
    {8, SHARED_BYTES_PER_BLOCK},       // cudaDevAttrMaxSharedMemoryPerBlock
    {10, WARP_SIZE},                   // cudaDevAttrWarpSize
    {13, CLOCK_MHZ * 1000},            // cudaDevAttrClockRate, in kHz
    {16, MULTIPROCESSORS},             // cudaDevAttrMultiProcessorCount
    {39, THREADS_PER_MULTIPROCESSOR},  // cudaDevAttrMaxThreadsPerMultiProcessor
    {75, CAPABILITY_MAJOR},            // cudaDevAttrComputeCapabilityMajor
};

constexpr int LEAST_STREAM_PRIORITY = 0;
constexpr int GREATEST_STREAM_PRIORITY = -5;

static bool device_exists(int device) {
  return device >= 0 && device < std::ssize(visible_gpus());
}

template <class Value>
static void set_property(char* properties, size_t offset, Value value) {
  memcpy(properties + offset, &value, sizeof value);
}

// The bytes of the UUID that hardware.h spells.
static void set_uuid(char* properties, int gpu) {
  constexpr size_t UUID_BYTES = 16;
  constexpr size_t BYTE_WITH_NUMBER = 3;
  memset(properties + UUID_OFFSET, 0x5a, UUID_BYTES);
  properties[UUID_OFFSET + BYTE_WITH_NUMBER] = gpu;
}

API int cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return SUCCESS;
}

API int cudaRuntimeGetVersion(int* version) {
  *version = CUDA_VERSION;
  return SUCCESS;
}

API int cudaGetDeviceCount(int* count) {
  *count = visible_gpus().size();
  if (*count == 0) {
    return fail_with(CUDA_NO_DEVICE);
  }
  return SUCCESS;
}

API int cudaGetDevice(int* device) {
  *device = current_device;
  return SUCCESS;
}

API int cudaSetDevice(int device) {
  if (!device_exists(device)) {
    return fail_with(CUDA_INVALID_DEVICE);
  }
  current_device = device;
  context_of(device);
  return SUCCESS;
}

API int cudaDeviceSynchronize() {
  wait_for_device(current_device);
  return SUCCESS;
}

API int cudaGetDeviceProperties(char* properties, int device) {
  if (!device_exists(device)) {
    return fail_with(CUDA_INVALID_DEVICE);
  }
  int gpu = visible_gpus()[device];
  memset(properties, 0, PROPERTIES_BYTES);
  strcpy(properties, GPU_NAME);
  set_uuid(properties, gpu);
  set_property<int64_t>(properties, TOTAL_MEMORY_OFFSET, settings::gpu_memory_bytes());
  set_property<int>(properties, PCI_BUS_OFFSET, FIRST_PCI_BUS + gpu);
  for (IntegerProperty property : INTEGER_PROPERTIES) {
    set_property<int>(properties, property.offset, property.value);
  }
  return SUCCESS;
}

API int cudaDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = 0;
  for (DeviceAttribute known : DEVICE_ATTRIBUTES) {
    if (known.number == attribute) {
      *value = known.value;
    }
  }
  return SUCCESS;
}

API int cudaDeviceGetPCIBusId(char* buffer, int size, int device) {
  if (!device_exists(device)) {
    return fail_with(CUDA_INVALID_DEVICE);
  }
  snprintf(buffer, size, "0000:%02X:00.0", FIRST_PCI_BUS + visible_gpus()[device]);
  return SUCCESS;
}

API int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = LEAST_STREAM_PRIORITY;
  *greatest = GREATEST_STREAM_PRIORITY;
  return SUCCESS;
}

API int cudaDeviceCanAccessPeer(int* can_access) {
  *can_access = true;
  return SUCCESS;
}

ALWAYS_SUCCEEDS(cudaDeviceEnablePeerAccess)
