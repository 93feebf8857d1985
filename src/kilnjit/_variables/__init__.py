"""Gives all the binaries of one library the same variables, or refuses the call. Start at library_state.py."""
