// Each case starts with a kernel, which kilnjit must notice cannot be compiled alone.
#include <new>

#include "harness.h"

__device__ int counter = 100;
__constant__ int factor = 1;
__device__ const int limits[] = {1, 2};

template <int N>
__global__ void count(int* out) {
  PUT(out, counter += N);
}

CASE(device_variable) {
  int* out = new_output();
  count<1><<<1, 1>>>(out);
  count<2><<<1, 1>>>(out);
  expect(out, 103);
  int value = 0;
  CHECK(cudaMemcpyFromSymbol(&value, counter, sizeof value));
  EXPECT_ON_GPU(value == 103);
}

template <int N>
__global__ void multiply(int* out) {
  PUT(out, factor * N);
}

CASE(constant_variable) {
  int* out = new_output();
  multiply<2><<<1, 1>>>(out);
  expect(out, 2);
  const int value = 5;
  CHECK(cudaMemcpyToSymbol(factor, &value, sizeof value));
  multiply<2><<<1, 1>>>(out);
  expect(out, 10);
  multiply<3><<<1, 1>>>(out);
  expect(out, 15);
}

__global__ void read_limit(int* out, int index) { PUT(out, limits[index]); }

CASE(overwritten_table) {
  int* out = new_output();
  read_limit<<<1, 1>>>(out, 1);
  expect(out, 2);
  const int values[] = {3, 4};
  CHECK(cudaMemcpyToSymbol(limits, values, sizeof values));
  read_limit<<<1, 1>>>(out, 1);
  expect(out, 4);
}

__device__ int next_ticket() {
  static int last = 0;
  return ++last;
}

template <int N>
__global__ void take_ticket(int* out) {
  PUT(out, next_ticket() * N);
}

CASE(local_static) {
  int* out = new_output();
  take_ticket<1><<<1, 1>>>(out);
  take_ticket<10><<<1, 1>>>(out);
  expect(out, 20);
}

template <class T>
T* allocate() {
  void* address = nullptr;
  CHECK(cudaMalloc(&address, sizeof(T)));
  return static_cast<T*>(address);
}

using Function = int (*)(int);

__device__ int twice(int x) { return 2 * x; }

__global__ void store_pointer(int* out, Function* slot) {
  *slot = twice;
  PUT(out, 0);
}

__global__ void call_pointer(int* out, Function* slot) { PUT(out, (*slot)(21)); }

CASE(function_pointer) {
  int* out = new_output();
  Function* slot = allocate<Function>();
  store_pointer<<<1, 1>>>(out, slot);
  call_pointer<<<1, 1>>>(out, slot);
  expect(out, 42);
}

struct Shape {
  __device__ virtual int corners() const { return 0; }
};

struct Square : Shape {
  __device__ int corners() const override { return 4; }
};

__global__ void construct(int* out, Square* place) {
  new (place) Square;
  PUT(out, 0);
}

__global__ void call_virtual(int* out, const Shape* shape) { PUT(out, shape->corners()); }

CASE(virtual_call) {
  int* out = new_output();
  Square* square = allocate<Square>();
  construct<<<1, 1>>>(out, square);
  call_virtual<<<1, 1>>>(out, square);
  expect(out, 4);
}

__global__ void independent(int* out) { PUT(out, 1); }

CASE(independent) {
  int* out = new_output();
  independent<<<1, 1>>>(out);
  expect(out, 1);
}
