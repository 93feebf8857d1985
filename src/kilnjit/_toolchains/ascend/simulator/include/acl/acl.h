// An empty stand-in for the Ascend SDK's header. Kernels include it for aclrtStream, which the CPU simulator declares.
