// XLA's threads flush denormals to zero, which would make a host function's results differ from those of a direct call.
#pragma once

#include <cstdint>

namespace kilnjit {

// Turns off this thread's flushing of denormals for a scope.
class WithDenormals {
 public:
  WithDenormals() : previous_(read_mode()) {
    if (previous_ & kFlushBits) write_mode(previous_ & ~kFlushBits);
  }
  WithDenormals(const WithDenormals&) = delete;
  ~WithDenormals() {
    if (previous_ & kFlushBits) write_mode(previous_);
  }

 private:
#if defined(__x86_64__)
  using Mode = uint32_t;
  static constexpr Mode kFlushBits = 1 << 15 | 1 << 6;  // FTZ and DAZ of MXCSR
  static Mode read_mode() { return __builtin_ia32_stmxcsr(); }
  static void write_mode(Mode mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static constexpr Mode kFlushBits = 1 << 24;  // FZ of FPCR
  static Mode read_mode() {
    Mode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write_mode(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else  // XLA flushes nothing on other processors.
  using Mode = uint32_t;
  static constexpr Mode kFlushBits = 0;
  static Mode read_mode() { return 0; }
  static void write_mode(Mode) {}
#endif

  const Mode previous_;
};

}  // namespace kilnjit
