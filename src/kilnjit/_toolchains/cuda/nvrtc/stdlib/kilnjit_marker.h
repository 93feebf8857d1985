// Empty on purpose. Every NVRTC compile includes it, so a log of NVRTC's file reads that lacks it must be incomplete.
