// The CUDA runtime's events.

#include <atomic>
#include <memory>

#include "api.h"
#include "clock.h"
#include "cuda_errors.h"
#include "host.h"

// One recording of an event. Whoever waits for it goes on doing so when the event is recorded again or destroyed.
struct Recording {
  std::atomic<bool> is_reached{false};
  double reached_at_s = 0;

  void reach() {
    reached_at_s = now_s();
    is_reached = true;
  }
};

// A cudaEvent_t points to one of these.
struct Event {
  std::shared_ptr<Recording> recording;  // Accessed atomically, since torch's watchdog polls from its own thread.

  std::shared_ptr<Recording> latest() {
    return std::atomic_load(&recording);
  }
};

// An event that was never recorded counts as reached.
API int cudaEventCreate(Event** event) {
  auto recording = std::make_shared<Recording>();
  recording->reach();
  *event = new Event{recording};
  return SUCCESS;
}

API int cudaEventCreateWithFlags(Event** event) {
  return cudaEventCreate(event);
}

API int cudaEventDestroy(Event* event) {
  delete event;
  return SUCCESS;
}

API int cudaEventRecord(Event* event, StreamHandle handle) {
  auto recording = std::make_shared<Recording>();
  std::atomic_store(&event->recording, recording);
  enqueue_effect(stream_of(handle), [recording] { recording->reach(); });
  return SUCCESS;
}

API int cudaEventRecordWithFlags(Event* event, StreamHandle handle) {
  return cudaEventRecord(event, handle);
}

API int cudaEventQuery(Event* event) {
  return event->latest()->is_reached ? SUCCESS : CUDA_NOT_READY;
}

// The driver's call, which whyhang's probe makes. Its events and its results are the runtime's.
API int cuEventQuery(Event* event) {
  return cudaEventQuery(event);
}

API int cudaEventSynchronize(Event* event) {
  std::shared_ptr<Recording> recording = event->latest();
  wait_until([recording] { return recording->is_reached.load(); });
  return SUCCESS;
}

API int cudaStreamWaitEvent(StreamHandle handle, Event* event) {
  std::shared_ptr<Recording> recording = event->latest();
  if (!recording->is_reached) {
    enqueue(stream_of(handle), {.try_to_finish = [recording] { return recording->is_reached.load(); }});
  }
  return SUCCESS;
}

API int cudaEventElapsedTime(float* milliseconds, Event* start_event, Event* end_event) {
  std::shared_ptr<Recording> start = start_event->latest();
  std::shared_ptr<Recording> end = end_event->latest();
  if (!start->is_reached || !end->is_reached) {
    return CUDA_NOT_READY;
  }
  *milliseconds = 1000 * (end->reached_at_s - start->reached_at_s);
  return SUCCESS;
}
