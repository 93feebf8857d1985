// Each support object starts with this text, which is preprocessed once.
#pragma once

#include <torch/types.h>

// The linker refuses to collect the needed parts of an object unless at least one is needed.
extern "C" __attribute__((weak, visibility("hidden"))) const char kilnjit_support = 0;
