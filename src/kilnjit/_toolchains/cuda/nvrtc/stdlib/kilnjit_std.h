// Makes std:: names resolve to libcu++. Include this file after a cuda/std header.
#pragma once
namespace std {
using namespace ::cuda::std;
}
