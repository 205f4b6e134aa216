// What all processes under one launcher share: a folder, and a table of who uses which GPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

// One process's use of one GPU. It lies in shared memory, where NVML reads it from any process.
struct GpuUser {
  std::atomic<int> pid;
  std::atomic<int> gpu;
  std::atomic<int> busy_percent;     // Of the last sampling period, with any kernel running.
  std::atomic<int> compute_percent;  // The same, for kernels that move memory.
  std::atomic<bool> waits_in_nccl;
  std::atomic<int64_t> memory_bytes;
};

struct SharedFile {
  void* memory;
  int descriptor;
};

std::string shared_path(const std::string& name);

// Maps a file of the shared folder, and creates it if need be. It is sparse: only pages that are written take memory.
SharedFile map_shared_file(const std::string& name, size_t bytes);

// The GPU behind each of this process's devices.
const std::vector<int>& visible_gpus();

// Enters this process in the table, until it ends.
GpuUser* add_user(int gpu);

std::vector<GpuUser*> users_of(int gpu);
int64_t used_memory_bytes(int gpu);
