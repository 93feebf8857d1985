"""Ascend's NPUs, through ACL or libruntime."""
