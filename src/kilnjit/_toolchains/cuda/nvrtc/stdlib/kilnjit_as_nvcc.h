// Included first under compiler="auto", to make NVRTC behave like nvcc. Each difference is either fixed here, or turned
// into an error that mentions kilnjit_differs. On that error, kilnjit compiles the source with nvcc instead.
#pragma once
#define KILNJIT_AS_NVCC

#undef NULL
#define NULL 0L

namespace kilnjit_math {
// nvcc promotes a math function's integer arguments to double, but NVRTC uses float. The overloads below match nvcc.
// Kind<T>::value is 1 for float, 2 for an integer and 4 for double. ORed together, 3 means a mix of float and integer.
template <class T>
struct Kind {};
#define KILNJIT_KIND(type, kind) \
  template <>                    \
  struct Kind<type> {            \
    enum { value = kind };       \
  };
KILNJIT_KIND(float, 1)
KILNJIT_KIND(double, 4)
KILNJIT_KIND(bool, 2)
KILNJIT_KIND(char, 2)
KILNJIT_KIND(signed char, 2)
KILNJIT_KIND(unsigned char, 2)
KILNJIT_KIND(short, 2)
KILNJIT_KIND(unsigned short, 2)
KILNJIT_KIND(int, 2)
KILNJIT_KIND(unsigned, 2)
KILNJIT_KIND(long, 2)
KILNJIT_KIND(unsigned long, 2)
KILNJIT_KIND(long long, 2)
KILNJIT_KIND(unsigned long long, 2)
#undef KILNJIT_KIND

template <int kinds>
struct Result {};
template <>
struct Result<3> {
  using type = double;
};
template <class A, class B, class C = A>
using IfFloatAndInteger = typename Result<Kind<A>::value | Kind<B>::value | Kind<C>::value>::type;
}  // namespace kilnjit_math

#define KILNJIT_PROMOTE(name)                                                       \
  template <class A, class B>                                                       \
  __device__ __forceinline__ kilnjit_math::IfFloatAndInteger<A, B> name(A a, B b) { \
    return name(static_cast<double>(a), static_cast<double>(b));                    \
  }
KILNJIT_PROMOTE(atan2)
KILNJIT_PROMOTE(copysign)
KILNJIT_PROMOTE(fdim)
KILNJIT_PROMOTE(fmax)
KILNJIT_PROMOTE(fmin)
KILNJIT_PROMOTE(fmod)
KILNJIT_PROMOTE(hypot)
KILNJIT_PROMOTE(nextafter)
KILNJIT_PROMOTE(pow)
KILNJIT_PROMOTE(remainder)
#undef KILNJIT_PROMOTE

template <class A, class B, class C>
__device__ __forceinline__ kilnjit_math::IfFloatAndInteger<A, B, C> fma(A a, B b, C c) {
  return fma(static_cast<double>(a), static_cast<double>(b), static_cast<double>(c));
}

// Unlike nvcc's, NVRTC's pow(x, int) multiplies in x's type. It cannot be replaced, so make calls fail as ambiguous.
inline namespace kilnjit_differs {
__device__ double pow(float, int);
__device__ double pow(double, int);
}  // namespace kilnjit_differs
