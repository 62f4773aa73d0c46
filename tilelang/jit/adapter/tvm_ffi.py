"""For programs that test a kernel for this adapter before they bypass its checks."""


class TVMFFIKernelAdapter:
    """No kernel has one, so such programs call the kernel itself."""
