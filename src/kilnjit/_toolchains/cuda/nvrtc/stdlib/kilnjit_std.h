// This lets std:: names resolve to libcu++. Include it after the cuda/std header.
#pragma once
namespace std {
using namespace ::cuda::std;
}
