// On Arm, g++ has had _Float16 in C++ only since version 13. __fp16 has the same format.
#pragma once

#if defined(__ARM_FP16_FORMAT_IEEE) && !defined(__clang__) && __GNUC__ < 13 && !defined(_Float16)
#define _Float16 __fp16
#endif
