// Every unit includes this. If the log of what NVRTC has read does not show it, that log is not believed.
