// The results of the CUDA runtime and driver, numbered as cudaError_t is in CUDA 13.
#pragma once

constexpr int CUDA_OUT_OF_MEMORY = 2;
constexpr int CUDA_NO_DEVICE = 100;
constexpr int CUDA_INVALID_DEVICE = 101;
constexpr int CUDA_NOT_READY = 600;
constexpr int CUDA_NOT_SUPPORTED = 801;

// Keeps an error for cudaGetLastError, and returns it.
int fail_with(int error);
