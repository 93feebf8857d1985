// Empty on purpose: NVRTC has built-in declarations of what <assert.h> provides to device code.
