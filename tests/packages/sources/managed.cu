#include "harness.h"

__managed__ int shared_value;

__global__ void read_managed(int* out) { PUT(out, shared_value); }

CASE(managed) {
  int* out = new_output();
  shared_value = 17;
  read_managed<<<1, 1>>>(out);
  expect(out, 17);
}
