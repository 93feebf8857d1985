// An empty stand-in. Kernel files include this header, but need nothing from it on the simulator.
