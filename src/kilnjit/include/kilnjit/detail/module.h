// Binds the functions of a module that load_inline has generated, without compiling pybind11's templates for them.
//
// Those templates take longer to compile than the rest of a small extension. The code here only describes a function's
// signature, and the support object does the rest. That object has converters for the common types. If a signature
// needs another, the module is compiled in the usual way. Only g++ compiles this file.
#pragma once

#include <new>

#pragma GCC system_header
#pragma GCC visibility push(hidden)
namespace kilnjit::module {

constexpr int kMaxSize = 192;  // No result or caster is larger.

struct Argument;
struct Result;

template <class T>
struct Converter {
  static const Argument argument;
  static const Result result;
};

struct Signature {
  // Call the function with the values at these addresses, and construct its result at `result`.
  void (*call)(void (*address)(), void* const* values, void* result);
  const Result* result;
  const Argument* const* arguments;
  int count;
};

void define(void* module, const char* name, const char* doc, const Signature& signature, void (*address)());

template <class T>
struct Plain {
  using Type = T;
};
template <class T>
struct Plain<T&> : Plain<T> {};
template <class T>
struct Plain<const T> : Plain<T> {};

// The code below works without a class's definition. Every class with a converter has a destructor, so the ABI passes
// it by address, and returns it through an address that the caller supplies.
template <class T, bool IsClass = __is_class(T)>
struct Passed {
  using Parameter = T;
  using Result = T;
  static T from(void* value) { return *static_cast<T*>(value); }
};
template <class T>
struct Passed<T, true> {
  using Parameter = void*;
  struct Result {
    ~Result();
    unsigned char bytes[kMaxSize];
  };
  static void* from(void* value) { return value; }
};
template <class T>
struct Passed<T&, false> : Passed<T, true> {};

template <int... Indices>
struct Places {};

template <class Indices, class R, class... Parameters>
struct Described;

template <int... Indices, class R, class... Parameters>
struct Described<Places<Indices...>, R, Parameters...> {
  static void call(void (*address)(), void* const* values, void* result) {
    using Returned = typename Passed<R>::Result;
    const auto function = reinterpret_cast<Returned (*)(typename Passed<Parameters>::Parameter...)>(address);
    if constexpr (__is_same_as(R, void)) {
      function(Passed<Parameters>::from(values[Indices])...);
    } else {
      ::new (result) Returned(function(Passed<Parameters>::from(values[Indices])...));
    }
  }
  static constexpr const Argument* arguments[] = {&Converter<typename Plain<Parameters>::Type>::argument..., nullptr};
  static constexpr Signature signature = {call, &Converter<R>::result, arguments, sizeof...(Parameters)};
};

template <class R, class... Parameters>
void define(void* module, const char* name, R (*function)(Parameters...), const char* doc) {
  using Function = Described<Places<__integer_pack(int(sizeof...(Parameters)))...>, R, Parameters...>;
  define(module, name, doc, Function::signature, reinterpret_cast<void (*)()>(function));
}

}  // namespace kilnjit::module
#pragma GCC visibility pop
