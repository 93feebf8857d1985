"""Runs a captured call again, either in a child process or as an exported C++ program."""
