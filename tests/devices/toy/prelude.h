#define __global__
extern "C" {
unsigned toy_thread;
}
