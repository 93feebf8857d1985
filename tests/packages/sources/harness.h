// The test programs are libraries of *cases*. They run on the stand-in runtime, and on a GPU, where they check results too.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <exception>

// The tests look for this number in the code of each kernel that is launched. A left-out body lacks it.
#define MARK 0x5EED5EED
#define PUT(out, value) ((out)[0] = (value), (out)[1] = MARK)

struct Failure {
  const char* text;
  long long value;
};

inline void fail_if(bool has_failed, const char* text, long long value) {
  if (has_failed) throw Failure{text, value};
}

inline bool is_on_gpu() { return !std::getenv("STAND_IN_RUNTIME_LOG"); }

inline void check(cudaError_t error, const char* text) { fail_if(error != cudaSuccess, text, error); }

#define CHECK(...) check(__VA_ARGS__, #__VA_ARGS__)
#define EXPECT_ON_GPU(...) fail_if(is_on_gpu() && !(__VA_ARGS__), #__VA_ARGS__, false)

// Return device memory for PUT, which holds `value` at first.
inline int* new_output(int value = 0) {
  const int content[2] = {value, 0};
  void* out = nullptr;
  CHECK(cudaMalloc(&out, sizeof content));
  CHECK(cudaMemcpy(out, content, sizeof content, cudaMemcpyHostToDevice));
  CHECK(cudaDeviceSynchronize());
  return static_cast<int*>(out);
}

inline void expect(const int* out, int expected) {
  int value = 0;
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(&value, out, sizeof value, cudaMemcpyDeviceToHost));
  fail_if(is_on_gpu() && value != expected, "the device", value);
}

inline int status_of(void (*body)(), const char* name) {
  try {
    body();
    return 0;
  } catch (const Failure& failure) {
    std::fprintf(stderr, "%s: %s gave %lld\n", name, failure.text, failure.value);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s threw: %s\n", name, error.what());
  }
  cudaGetLastError();
  return 1;
}

#define CASE(name)                                                        \
  void case_##name();                                                     \
  extern "C" int run_##name() { return status_of(case_##name, #name); } \
  void case_##name()
