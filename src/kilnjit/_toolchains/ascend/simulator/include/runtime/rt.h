// An empty stand-in for the Ascend SDK's header. Kernels include it, but need nothing from it on the CPU simulator.
