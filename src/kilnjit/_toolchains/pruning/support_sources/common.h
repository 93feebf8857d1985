// Each source in this folder starts with this header, which is preprocessed once for all of them. See support.py.
#pragma once

#include <torch/types.h>

// `ld -r --gc-sections` fails unless it is told to keep at least one symbol. Support.extract always names this one.
extern "C" __attribute__((weak, visibility("hidden"))) const char kilnjit_support = 0;
