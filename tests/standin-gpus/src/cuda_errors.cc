#include "cuda_errors.h"

#include <utility>

#include "api.h"

static thread_local int last_error = SUCCESS;

int fail_with(int error) {
  last_error = error;
  return error;
}

API int cudaPeekAtLastError() {
  return last_error;
}

API int cudaGetLastError() {
  return std::exchange(last_error, SUCCESS);
}

API int cuGetErrorString(int /*error*/, const char** text) {
  *text = "not supported by the stand-in";
  return SUCCESS;
}
