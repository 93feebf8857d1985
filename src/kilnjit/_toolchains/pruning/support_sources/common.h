// The common start of every support object's source. It is preprocessed only once. See support.py.
#pragma once

#include <torch/types.h>

// `ld -r --gc-sections` fails without at least one root symbol. Support.extract always passes this one.
extern "C" __attribute__((weak, visibility("hidden"))) const char kilnjit_support = 0;
