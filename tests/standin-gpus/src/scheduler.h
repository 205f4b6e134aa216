// The pretend GPUs at work: one thread in each process, which works through the queues of all its streams.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "machine.h"

// What a task looks like to NVML while it holds its stream.
enum class Load {
  none,     // A copy, an event or a wait for one. The GPU reads as idle.
  compute,  // 100% busy, with memory traffic.
  spin,     // 100% busy, without.
  nccl,     // As `spin`, and it can shut other processes out.
};

// One entry of a stream.
struct Task {
  Load load = Load::none;
  double duration_s = 0;
  // Called on the scheduler's thread once the duration has passed, and again until it returns true. May be empty.
  std::function<bool()> try_to_finish;
  double issued_at_s = 0;
};

// A cudaStream_t points to one of these.
struct Stream {
  int device;
  std::atomic<uint64_t> issued{0};
  std::atomic<uint64_t> completed{0};
  // Only the scheduler touches these two, under its mutex.
  std::deque<Task> queue;
  double free_at_s = 0;
};

// A process's state on one device: CUDA's primary context.
struct Context {
  GpuUser* user;
  Stream* default_stream;
};

bool has_context(int device);

// Creates the context if need be. The first one starts the scheduler's thread.
Context& context_of(int device);

Stream* create_stream(int device);
std::vector<Stream*> streams_of(int device);

// Adds a task to a stream, without ever waiting.
void schedule(Stream* stream, Task task);
