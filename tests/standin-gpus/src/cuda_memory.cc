#include "cuda_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "api.h"
#include "cuda_errors.h"
#include "host.h"
#include "settings.h"

// Numbered as cudaMemoryType is in CUDA 13.
enum class MemoryType { pageable = 0, pinned = 1, device = 2 };

// The start of cudaPointerAttributes in CUDA 13.
struct PointerAttributes {
  MemoryType type;
  int device;
  const void* device_pointer;
  const void* host_pointer;
};

struct Allocation {
  MemoryType type;
  int device;
  size_t bytes;
};

static std::mutex allocations_mutex;
// By address, highest first. Never destroyed: threads outlive main().
static auto& allocations = *new std::map<const char*, Allocation, std::greater<>>;

// The allocation that a pointer lies in. Pageable memory has none.
static std::optional<Allocation> allocation_at(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  std::lock_guard lock(allocations_mutex);
  auto nearest = allocations.lower_bound(address);
  if (nearest == allocations.end() || address >= nearest->first + nearest->second.bytes) {
    return std::nullopt;
  }
  return nearest->second;
}

static bool is_pageable(const void* pointer) {
  return !allocation_at(pointer);
}

bool is_device_memory(const void* pointer) {
  std::optional<Allocation> allocation = allocation_at(pointer);
  return allocation && allocation->type == MemoryType::device;
}

// One more than was asked for, since mmap refuses a length of 0.
static size_t mapped_bytes(Allocation allocation) {
  return allocation.bytes + 1;
}

static int allocate_memory(void** pointer, Allocation allocation) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, mapped_bytes(allocation), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) {
    return fail_with(CUDA_OUT_OF_MEMORY);
  }
  if (allocation.type == MemoryType::device) {
    context_of(allocation.device).user->memory_bytes += allocation.bytes;
  }
  std::lock_guard lock(allocations_mutex);
  allocations[static_cast<char*>(memory)] = allocation;
  *pointer = memory;
  return SUCCESS;
}

static size_t free_device_bytes() {
  int gpu = context_of(current_device).user->gpu;
  return std::max<int64_t>(settings::gpu_memory_bytes() - used_memory_bytes(gpu), 0);
}

// ---- Allocating

API int cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = free_device_bytes();
  *total_bytes = settings::gpu_memory_bytes();
  return SUCCESS;
}

API int cudaMalloc(void** pointer, size_t bytes) {
  if (bytes > free_device_bytes()) {
    return fail_with(CUDA_OUT_OF_MEMORY);
  }
  return allocate_memory(pointer, {MemoryType::device, current_device, bytes});
}

API int cudaHostAlloc(void** pointer, size_t bytes) {
  return allocate_memory(pointer, {MemoryType::pinned, 0, bytes});
}

// As in CUDA, this waits for everything on the device, and cudaFree(nullptr) creates the context.
API int cudaFree(void* pointer) {
  context_of(current_device);
  std::optional<Allocation> allocation = allocation_at(pointer);
  if (!allocation) {
    return SUCCESS;
  }
  if (allocation->type == MemoryType::device) {
    wait_for_device(allocation->device);
    context_of(allocation->device).user->memory_bytes -= allocation->bytes;
  } else {
    wait_for_device(current_device);
  }
  std::lock_guard lock(allocations_mutex);
  allocations.erase(static_cast<char*>(pointer));
  munmap(pointer, mapped_bytes(*allocation));
  return SUCCESS;
}

API int cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}

API int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  Allocation allocation = allocation_at(pointer).value_or(Allocation{MemoryType::pageable, 0, 0});
  *attributes = {allocation.type, allocation.device, pointer, pointer};
  return SUCCESS;
}

// ---- Copying. The direction is told from the pointers, so the caller's `kind` is ignored.

// As in CUDA, pageable memory is read before this returns, and a copy into it blocks the host.
API int cudaMemcpyAsync(void* destination, const void* source, size_t bytes, int /*kind*/, StreamHandle handle) {
  Stream* stream = stream_of(handle);
  if (is_pageable(source)) {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(source), bytes);
    enqueue_effect(stream, [=] { memcpy(destination, staged->data(), bytes); });
  } else {
    enqueue_effect(stream, [=] { memmove(destination, source, bytes); });
  }
  if (is_pageable(destination)) {
    wait_for_stream(stream);
  }
  return SUCCESS;
}

API int cudaMemcpy(void* destination, const void* source, size_t bytes, int kind) {
  cudaMemcpyAsync(destination, source, bytes, kind, nullptr);
  wait_for_stream(stream_of(nullptr));
  return SUCCESS;
}

API int cudaMemcpyPeerAsync(void* destination, int /*destination_device*/, const void* source, int /*source_device*/,
                            size_t bytes, StreamHandle handle) {
  return cudaMemcpyAsync(destination, source, bytes, /*kind=*/0, handle);
}

API int cudaMemsetAsync(void* destination, int value, size_t bytes, StreamHandle handle) {
  enqueue_effect(stream_of(handle), [=] { memset(destination, value, bytes); });
  return SUCCESS;
}
