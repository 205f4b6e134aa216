// The runtime's calls that the driver's are built on.
#pragma once

#include "api.h"

API int cudaSetDevice(int device);
API int cudaDeviceGetAttribute(int* value, int attribute, int device);
