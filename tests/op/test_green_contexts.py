"""`sms` in a green context, against the stand-in driver."""

import contextlib
import ctypes
import struct

import kilnjit as kj
from tests.fakes.cuda import on_device

SOURCE = "template <int SMS> __global__ void k(const float* x, float* y, int count) {}"


@contextlib.contextmanager
def green_context(driver, sms):
    driver.library.stand_in_resize_green_context(sms)
    driver.library.stand_in_enter_green_context()
    try:
        yield
    finally:
        driver.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def test_sms_counts_the_multiprocessors_of_the_current_green_context(driver):
    values = {"SMS": "sms", "count": "2 * sms"}
    op = kj.op(kj.inline(SOURCE, "cuda").kernel("k"), "x[n] -> y[sms]", values=values, grid="sms", block=1)

    def check(sms, device=0):
        y = op(on_device(4, device=device))
        launch = driver.launch()
        assert (y.shape, launch["grid"][0], launch["arguments"][2]) == ((sms,), sms, struct.pack("i", 2 * sms))
        assert f"ILi{sms}E" in launch["name"]

    check(132)
    for sms in (16, 8, 16):
        with green_context(driver, sms):
            check(sms)
            check(132, device=1)
        check(132)
