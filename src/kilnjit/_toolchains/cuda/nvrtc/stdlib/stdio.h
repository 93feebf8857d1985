// Empty on purpose: NVRTC has built-in declarations of this header's device functions, such as printf.
