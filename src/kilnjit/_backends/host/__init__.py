"""C and C++ through g++ or clang++."""
