"""The host back end, which builds C and C++ with g++ or clang++."""
