# `make` builds ./replay, which runs the captured binary on the captured data. `make run` runs it too.
# ./replay also runs under ncu, compute-sanitizer and gdb.
CXXFLAGS ?= -O1 -g
NVCC ?= nvcc

.PHONY: run rebuild

replay: main.cpp call.h device.h description.h
	$(CXX) -std=c++17 -Iinclude $(CXXFLAGS) main.cpp -o $@ -ldl $(LIBRARIES)

run: replay
	./replay
