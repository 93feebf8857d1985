// Included in every NVRTC compile. If the log of NVRTC's file reads omits this header, the log is incomplete.
