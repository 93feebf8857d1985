"""C++ functions that show what they have received, and helpers for calling them."""

import ctypes

import numpy as np
import pytest

import kilnjit as kj

NUMBERS = {
    "bool": "bool",
    "int8": "int8_t",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint16": "uint16_t",
    "uint32": "unsigned",
    "uint64": "size_t",
    "float16": "_Float16",
    "float32": "float",
    "float64": "double",
    "complex64": "std::complex<float>",
    "complex128": "double _Complex",
}
SOURCE = r"""
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <kilnjit/tensor.h>

typedef struct CUstream_st* cudaStream_t;
enum cudaError { cudaSuccess, cudaErrorInvalidValue };
enum class Mode : uint8_t { a, b };
struct Pair { int32_t a; double b; };
struct alignas(16) Quad { float v[4]; };
struct Opaque;
struct Big { char bytes[5000]; };
namespace c10 { struct BFloat16 { uint16_t x; }; struct Float8_e4m3fn { uint8_t x; }; }
#define ADDRESS(name, type) uintptr_t name(type p) { return (uintptr_t)p; }

void saxpy(float a, const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] += a * x[i]; }
uintptr_t in(const float* p) { return (uintptr_t)p; }
uintptr_t out(float* p) { return (uintptr_t)p; }
uintptr_t any(void* p) { return (uintptr_t)p; }
uintptr_t bytes(const uint8_t* p) { return (uintptr_t)p; }
uintptr_t chars(char* p) { return (uintptr_t)p; }
uintptr_t quads(Quad* p) { return (uintptr_t)p; }
uintptr_t opaque(Opaque* p) { return (uintptr_t)p; }
uintptr_t rows(float (*p)[4]) { return (uintptr_t)p; }
uintptr_t brain(c10::BFloat16* p) { return (uintptr_t)p; }
uintptr_t fp8(c10::Float8_e4m3fn* p) { return (uintptr_t)p; }
void allocate(void** out) { *out = (void*)0x1230; }
void count(size_t* out) { *out = 77; }
size_t length(const char* text) { return strlen(text); }
const char* greeting() { return "héllo"; }
uint8_t echo_uint8(uint8_t x) { return x; }
Mode echo_mode(Mode x) { return x; }
uint16_t brain_bits(c10::BFloat16 x) { return x.x; }
c10::BFloat16 echo_brain(c10::BFloat16 x) { return x; }
long double echo_long(long double x) { return x; }
double by_reference(const int& a, const double& b, const Pair& c, const float* const& d) { return a + b + c.b + *d; }
double sum(Pair p) { return p.a + p.b; }
Pair make_pair(int a) { return {a, 0.5}; }
int last(char pad, Big big, Quad quad) { return pad + big.bytes[4999] + quad.v[3]; }
uintptr_t stream_of(int n, cudaStream_t stream) { return (uintptr_t)stream; }
double at(kilnjit::Tensor<const double, 2> t, int i, int j) { return t(i, j); }
long long fill(const kilnjit::Tensor<float, 1>& t) { for (int i = 0; i < t.size(0); ++i) t(i) = i; return t.numel(); }
double pair_at(kilnjit::Tensor<const Pair, 1> t, int i) { return t(i).b; }
cudaError status(int code) { return cudaError(code); }
void throws(int kind) { if (kind == 0) throw std::out_of_range("no such row"); if (kind == 1) throw "text"; throw 7; }
void wait_for(volatile int* flag) { flag[1] = 1; while (!flag[0]) {} }
int keep_going(int n) { return n + 1; }

void by_rvalue(int&& n) {}
struct Owner { std::string text; };
int by_owner(Owner s) { return 0; }
Owner to_owner() { return {}; }
int variadic(int n, ...) { return n; }
"""
SOURCE += "".join(
    f"{type} echo_{name}({type} x) {{ return x; }}\nuintptr_t of_{name}({type}* p) {{ return (uintptr_t)p; }}\n"
    for name, type in NUMBERS.items()
)
PAIR = np.dtype([("a", "i4"), ("b", "f8")], align=True)


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int32), ("b", ctypes.c_double))


def refused(match):
    return pytest.raises(kj.ArgumentError, match=match)


def ones(count=4, dtype="float32"):
    return np.ones(count, dtype)
