// PTO, Ascend's tile library, has a CPU simulator. This header adds the NPU compiler's built-ins that the simulator
// lacks, and is included before the user's source.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "kilnjit_extents.h"

// simulator/compiler.py patches PTO's code: each tile store sets `stored`, and each failed check calls `fail`.
namespace kilnjit_simulator {
inline thread_local bool stored;

[[noreturn]] inline void fail() {
  throw std::runtime_error("a PTO constraint was violated; see stderr for details");
}
[[noreturn]] inline void fail(const char* condition, const char* file, unsigned line, const char*) {
  throw std::runtime_error(file + (":" + std::to_string(line)) + ": a constraint was violated: " + condition);
}
}  // namespace kilnjit_simulator

#include <pto/pto-inst.hpp>

// Kernels test these macros with #if. They are defined after the include, since PTO's headers must not see them.
#define __CCE__ 1
#define __CCE_AICORE__ 220
#define __NPU_ARCH__ 2201
#define PTO_NPU_ARCH_A2A3
#ifdef KILNJIT_VEC
#define __DAV_C220_VEC__ 1
#define __DAV_VEC__ 1
#endif
#ifdef KILNJIT_CUBE
#define __DAV_C220_CUBE__ 1
#define __DAV_CUBE__ 1
#endif

#ifndef EVENT_ID1
#define EVENT_ID1 1
#define EVENT_ID2 2
#define EVENT_ID3 3
#define EVENT_ID4 4
#define EVENT_ID5 5
#define EVENT_ID6 6
#define EVENT_ID7 7
#endif

// The simulator has no atomic mode to set and no cache to flush.
#define set_atomic_none()
#define dcci(...)

// These built-ins are variables, because macros would clash with kernels' local variables of the same names. The
// namespace stops kilnjit from mistaking them for the user's global variables.
namespace kilnjit_simulator {
inline thread_local int64_t block_idx, block_num;
}
using kilnjit_simulator::block_idx;
using kilnjit_simulator::block_num;

// kilnjit.ascend.load_lib looks for this symbol, to tell a library for the simulator from one for an NPU.
extern "C" {
__attribute__((weak, visibility("default"))) char kilnjit_simulated;
}

namespace kilnjit_simulator {

// Whether the current block has called get_subblockid() and get_subblockdim(), respectively.
inline thread_local bool asked_which_half, asked_how_many;

// Holds the <<<...>>> part of a launch, of which only the block count matters here.
struct Blocks {
  template <class... Ignored>
  explicit Blocks(uint32_t blocks, const Ignored&...) : count(blocks) {}
  uint32_t count;
};

template <class T>
bool is_zero(const T& value) {
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) return value == 0;
  return false;
}

// Runs the kernel's blocks one after another.
// simulator/compiler.py inspects the user's source, and replaces each KILNJIT_ name below with true or false.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, Blocks blocks, Arguments... arguments) {
  if (blocks.count < 1 || blocks.count > 65535) throw std::invalid_argument("a launch needs 1 to 65535 blocks");
  block_num = blocks.count;
  stored = false;
  for (uint32_t block = 0; block < blocks.count; ++block) {
    block_idx = block;
    asked_which_half = asked_how_many = false;
    // A block has two vector cores, or "halves". Run the second half only if the first calls get_subblockid().
    const uint32_t halves = KILNJIT_HAS_HALVES ? 2 : 1;
    for (uint32_t half = 0; half < halves; ++half) {
      const pto::cpu_sim::ScopedExecutionContext context(block, half, halves);
      kernel(arguments...);
      if (!asked_which_half) break;
    }
    if (KILNJIT_HAS_CUBE_WORK && asked_which_half && !asked_how_many)
      throw std::runtime_error(
          "this kernel calls get_subblockid() but not get_subblockdim(), so it assumes that there are "
          "two vector cores beside a cube core. The simulator runs only one vector core if a kernel uses a cube core");
  }
  // An integer argument of 0 may be an empty size, in which case storing nothing is correct.
  if (KILNJIT_MUST_STORE && !stored && !(is_zero(arguments) || ...))
    throw std::runtime_error(
        "the kernel stored no tile. An #if may have removed its body: check for a condition that is false on the "
        "simulated NPU model (dav-2201), or that needs a macro which you have not defined. "
        "If storing nothing is intended, pass defines={'KILNJIT_TRUST_GUARDS': 1}");
}

inline int64_t blocks() { return block_num; }

inline int64_t subblock() {
  asked_which_half = true;
  return get_subblockid();
}

inline int64_t subblocks() {
  asked_how_many = true;
  return get_subblockdim();
}

}  // namespace kilnjit_simulator

#define get_block_num() ::kilnjit_simulator::blocks()
#define get_subblockid() ::kilnjit_simulator::subblock()
#define get_subblockdim() ::kilnjit_simulator::subblocks()
