// The CUDA runtime's streams. They have no priorities, and are never captured into a graph.

#include "api.h"
#include "cuda_errors.h"
#include "host.h"

constexpr int NOT_CAPTURING = 0;  // cudaStreamCaptureStatusNone

API int cudaStreamCreateWithFlags(Stream** stream) {
  *stream = create_stream(current_device);
  return SUCCESS;
}

API int cudaStreamCreateWithPriority(Stream** stream) {
  return cudaStreamCreateWithFlags(stream);
}

ALWAYS_SUCCEEDS(cudaStreamDestroy)

API int cudaStreamGetPriority(StreamHandle, int* priority) {
  *priority = 0;
  return SUCCESS;
}

API int cudaStreamSynchronize(StreamHandle handle) {
  wait_for_stream(stream_of(handle));
  return SUCCESS;
}

API int cudaStreamQuery(StreamHandle handle) {
  Stream* stream = stream_of(handle);
  return stream->completed == stream->issued ? SUCCESS : CUDA_NOT_READY;
}

API int cudaLaunchHostFunc(StreamHandle handle, void (*function)(void*), void* argument) {
  enqueue_effect(stream_of(handle), [=] { function(argument); });
  return SUCCESS;
}

API int cudaStreamBeginCapture() {
  return fail_with(CUDA_NOT_SUPPORTED);
}

API int cudaStreamIsCapturing(StreamHandle, int* status) {
  *status = NOT_CAPTURING;
  return SUCCESS;
}

API int cudaStreamGetCaptureInfo(StreamHandle, int* status) {
  *status = NOT_CAPTURING;
  return SUCCESS;
}

ALWAYS_SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
