import pytest

import kilnjit as kj

SOURCE = """
#include <kilnjit/tensor.h>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

template <class T> void add(const T* x, const T* y, T* out, long n) { for (long i = 0; i < n; ++i) out[i] = x[i] + y[i]; }

template <class T, class Sum = double>
void rms(const T* x, const T* w, T* y, Sum* rstd, long rows, int cols, double eps = 1e-6) {
  for (long row = 0; row < rows; ++row, x += cols, y += cols) {
    Sum squares = 0;
    for (int col = 0; col < cols; ++col) squares += x[col] * x[col];
    rstd[row] = 1 / std::sqrt(squares / cols + eps);
    for (int col = 0; col < cols; ++col) y[col] = x[col] * rstd[row] * w[col];
  }
}
template <class T>
void rms_backward(const T* dy, const T* x, const T* w, const double* rstd, T* dx, T* dw, long rows, int cols) {
  for (long row = 0; row < rows; ++row, x += cols, dy += cols, dx += cols) {
    double dot = 0;
    for (int col = 0; col < cols; ++col) dot += dy[col] * w[col] * x[col];
    for (int col = 0; col < cols; ++col) {
      dx[col] = rstd[row] * (dy[col] * w[col] - x[col] * dot * rstd[row] * rstd[row] / cols);
      dw[col] += dy[col] * x[col] * rstd[row];
    }
  }
}

void axpy(float a, const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] += a * x[i]; }
float dot(const float* x, const float* y, int n) { float sum = 0; while (n--) sum += x[n] * y[n]; return sum; }
void total(const float* x, float* sum, signed char n) { for (int i = 0; i < n; ++i) *sum += x[i]; }
void head(const float* in, float* out, int k = 2) { std::memcpy(out, in, k * sizeof(float)); }
void scale(const float* x, const float* bias, float* y, int n, float factor = std::sqrt(4.0f), bool negate = false) {
  if (factor < 0) throw std::domain_error("a negative factor");
  for (int i = 0; i < n; ++i) y[i] = (negate ? -factor : factor) * x[i] + (bias ? bias[i] : 0);
}
void row_sums(const float* x, float* sums, long* address, int rows, int cols, long ld) {
  *address = (long)x;
  for (int row = 0; row < rows; ++row) {
    sums[row] = 0;
    for (int col = 0; col < cols; ++col) sums[row] += x[row * ld + col];
  }
}
long address_of(kilnjit::Tensor<const float, 2> x) { return (long)x.data; }
template <int N, bool NEGATE, int SCALE = 10> void fixed(const float* x, int* out) { *out = (NEGATE ? -N : N) * SCALE; }
void careless(float* out, float* x, float* y, int n) { for (int i = 0; i < n; ++i) out[i] = x[i] + y[i]; }
void affine(const float* x, float* y, int n, float scale = 1, float shift = 0) { while (n--) y[n] = scale * x[n] + shift; }
void counted(const float* x, float* y, int n, int* count, void* upstream) { *count = n + (upstream != nullptr); }
void spoil(float* x) { *x = 99; throw std::runtime_error("too late"); }
void raw(const uint8_t* x, uint8_t* out, long size) { std::memcpy(out, x, size); }
void twice(const float* x, float* y, int n) { while (n--) y[n] = 2 * x[n]; }
void twice(const int* x, int* y, int n) { while (n--) y[n] = -2 * x[n]; }

enum class Mode { plain, doubled };
struct Options { int offset; float factor; };
constexpr int kTile = 3;
template <class T, int N> struct Tile { T items[N]; };
template <class T, int N, Mode MODE>
void described(const T* x, long* out, long size, Mode mode, Options options, const char* text) {
  const long seen[] = {N, long(MODE), size, long(mode), options.offset, long(std::strlen(text))};
  std::memcpy(out, seen, sizeof seen);
}
"""


@pytest.fixture(scope="session")
def lib():
    return kj.inline(SOURCE, name="operators")


@pytest.fixture(scope="session")
def add(lib):
    return kj.op(lib.add, "x[...], y[...] -> out[...]", values={"n": "numel(x)"})


@pytest.fixture(scope="session")
def rms(lib):
    return kj.op(lib.rms, "x[..., cols], w[cols] -> y[..., cols], rstd[...]", values={"rows": "numel(rstd)"})


@pytest.fixture(scope="session")
def rms_backward(lib):
    shapes = "dy[..., cols], x[..., cols], w[cols], rstd[...] -> dx[..., cols], dw[cols]"
    return kj.op(lib.rms_backward, shapes, values={"rows": "numel(rstd)"}, zeroed=["dw"])


@pytest.fixture(scope="session")
def axpy(lib):
    return kj.op(lib.axpy, "x[n], y[n]")


@pytest.fixture(scope="session")
def scale(lib):
    return kj.op(lib.scale, "x[n] -> y[n]", values={"bias": None})
