"""This folder is put on PYTHONPATH, so that every child process runs its sitecustomize.py."""
