"""Prebuilds the code that an earlier run logged to KILNJIT_RECORD, and writes bundles."""
