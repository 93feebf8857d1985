// State that neither this source's host code nor the top level of its PTX shows.
#include "harness.h"

__device__ const int sentinel = 0;
__device__ const int table[] = {1, 2};
static __constant__ int set_by_host;

__global__ void store_address(int* out, const int** place) {
  *place = &sentinel;
  PUT(out, 1);
}

__global__ void compare_address(int* out, const int** place) { PUT(out, *place == &sentinel ? 2 : 3); }

CASE(compared_address) {
  int* out = new_output();
  const int** place = reinterpret_cast<const int**>(new_output());
  store_address<<<1, 1>>>(out, place);
  compare_address<<<1, 1>>>(out, place);
  expect(out, 2);
}

__device__ __noinline__ int next_in_assembly() {
  int earlier;
  asm volatile("{ .global .u32 count; atom.global.add.u32 %0, [count], 1; }" : "=r"(earlier));
  return earlier;
}

template <int N>
__global__ void count_in_assembly(int* out) {
  PUT(out, next_in_assembly() + N);
}

CASE(variable_in_assembly) {
  int* out = new_output();
  count_in_assembly<10><<<1, 1>>>(out);
  count_in_assembly<20><<<1, 1>>>(out);
  expect(out, 21);
}

__device__ __noinline__ int next_without_spaces() {
  int earlier;
  asm volatile("{.global.u32 count;atom.global.add.u32 %0,[count],1;}" : "=r"(earlier));
  return earlier;
}

__global__ void count_without_spaces(int* out) { PUT(out, next_without_spaces()); }

CASE(variable_in_dense_assembly) {
  int* out = new_output(5);
  count_without_spaces<<<1, 1>>>(out);
  expect(out, 0);
}

// The address of a function's name often identifies a type.
template <class T>
__device__ __noinline__ const char* tag_of() {
  return __PRETTY_FUNCTION__;
}

__global__ void store_tag(int* out, const char** place) {
  *place = tag_of<int>();
  PUT(out, 1);
}

__global__ void compare_tag(int* out, const char** place) { PUT(out, *place == tag_of<int>() ? 2 : 3); }

CASE(compared_string) {
  int* out = new_output();
  const char** place = reinterpret_cast<const char**>(new_output());
  store_tag<<<1, 1>>>(out, place);
  compare_tag<<<1, 1>>>(out, place);
  expect(out, 2);
}

__global__ void read_table(int* out, int index) { PUT(out, table[index]); }

int overwrite(const void* symbol, int value);  // In overwrite.cpp.

CASE(overwritten_elsewhere) {
  int* out = new_output();
  read_table<<<1, 1>>>(out, 0);
  CHECK(static_cast<cudaError_t>(overwrite(table, 7)));
  read_table<<<1, 1>>>(out, 0);
  expect(out, 7);
}

__global__ void read_constant(int* out) { PUT(out, set_by_host); }

CASE(used_only_in_host_pass) {
  int* out = new_output();
#ifndef __CUDA_ARCH__
  CHECK(static_cast<cudaError_t>(overwrite(&set_by_host, 8)));
#endif
  read_constant<<<1, 1>>>(out);
  expect(out, 8);
}
