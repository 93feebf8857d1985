// Kernel files include this, and on the simulator need nothing from it.
