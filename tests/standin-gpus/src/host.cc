#include "host.h"

#include <sched.h>
#include <unistd.h>

#include "faults.h"
#include "settings.h"

constexpr uint64_t QUEUE_DEPTH = 1024;
constexpr useconds_t NAP_US = 1000;
constexpr double FOR_EVER_S = 1e9;

// Null, cudaStreamLegacy and cudaStreamPerThread are 0, 1 and 2.
constexpr uintptr_t LAST_DEFAULT_STREAM_HANDLE = 2;

Stream* stream_of(StreamHandle handle, int device) {
  if (reinterpret_cast<uintptr_t>(handle) <= LAST_DEFAULT_STREAM_HANDLE) {
    return context_of(device).default_stream;
  }
  return static_cast<Stream*>(handle);
}

void wait_until(const Condition& condition) {
  settings::HostWait how = settings::host_wait();
  while (!condition()) {
    if (how == settings::HostWait::yield) {
      sched_yield();
    } else if (how == settings::HostWait::sleep) {
      usleep(NAP_US);
    }
  }
}

void enqueue(Stream* stream, Task task) {
  wait_until([stream] { return stream->issued < stream->completed + QUEUE_DEPTH; });
  schedule(stream, std::move(task));
}

static Condition finishes_at_once(Effect effect) {
  if (!effect) {
    return {};
  }
  return [effect = std::move(effect)] {
    effect();
    return true;
  };
}

void enqueue_effect(Stream* stream, Effect effect) {
  enqueue(stream, {.try_to_finish = finishes_at_once(std::move(effect))});
}

void enqueue_kernel(Stream* stream, Load load, double duration_s, Effect effect) {
  if (is_stuck(visible_gpus()[stream->device])) {
    load = Load::spin;
    duration_s = FOR_EVER_S;
  }
  enqueue(stream, {.load = load, .duration_s = duration_s, .try_to_finish = finishes_at_once(std::move(effect))});
}

void wait_for_stream(Stream* stream) {
  uint64_t issued = stream->issued;
  wait_until([stream, issued] { return stream->completed >= issued; });
}

void wait_for_device(int device) {
  for (Stream* stream : streams_of(device)) {
    wait_for_stream(stream);
  }
}
