// A host thread's side of the device: handing it work, and waiting for it.
#pragma once

#include <functional>

#include "scheduler.h"

using Condition = std::function<bool()>;
using Effect = std::function<void()>;

// A cudaStream_t, which is a Stream* or one of CUDA's names for the default stream.
using StreamHandle = void*;

constexpr double KERNEL_DURATION_S = 5e-6;

// The calling thread's, as cudaSetDevice sets it.
inline thread_local int current_device = 0;

Stream* stream_of(StreamHandle handle, int device = current_device);

// Every wait of a host for a device ends up here, and waits as STANDIN_WAIT says.
void wait_until(const Condition& condition);

// These three block while the stream's queue is full.
void enqueue(Stream* stream, Task task);
void enqueue_effect(Stream* stream, Effect effect);
void enqueue_kernel(Stream* stream, Load load, double duration_s, Effect effect = {});

void wait_for_stream(Stream* stream);
void wait_for_device(int device);
