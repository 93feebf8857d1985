// Empty on purpose. Every NVRTC compile includes this file, so kilnjit knows that its log of NVRTC's file reads is
// incomplete if this file is missing from the log.
