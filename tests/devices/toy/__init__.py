"""All that a new kind of device needs: a back end, a platform and a table of native functions."""
