# DLPack and the CUDA driver, as abi.h declares them, and torch's side of DLPack.

cdef extern from "abi.h":
    ctypedef struct DLTensor:
        void* data
        int32_t device_type, device_id, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t* shape
        int64_t* strides
        uint64_t byte_offset

    ctypedef struct DLPackExchangeAPI:
        uint32_t major, minor
        DLPackExchangeAPI* previous
        int (*describe)(void*, DLTensor*) except -1
        int (*current_stream)(int, int32_t, void**) except -1

    ctypedef struct LaunchAttribute:
        int32_t id
        int32_t value[16]

    ctypedef struct LaunchConfig:
        uint32_t grid[3]
        uint32_t block[3]
        uint32_t shared_bytes
        void* stream
        LaunchAttribute* attributes
        uint32_t attribute_count

    enum: ATTRIBUTE_COOPERATIVE, ATTRIBUTE_DEPENDENT_LAUNCH
    ctypedef int (*LaunchFunction)(const LaunchConfig*, void*, void**, void**) noexcept
    ctypedef int (*EncodeFunction)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                                   const uint32_t*, int, int, int, int) noexcept
    ctypedef int (*EncodeIm2colFunction)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const int*,
                                         const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int) noexcept
    ctypedef int (*GetContextFunction)(void**) noexcept
    ctypedef int (*SetContextFunction)(void*) noexcept
    ctypedef int (*IsCapturingFunction)(void*, int*) noexcept

cdef enum:
    CUDA_DEVICE = 2
    DLPACK_MAJOR = 1
    DLPACK_LEAST_MINOR = 2  # From here on, a tensor's strides are never null.


cdef DLPackExchangeAPI* exchange_api(object capsule) except NULL:
    """The table of functions in the version that abi.h declares. A newer table leads to the older ones."""
    cdef DLPackExchangeAPI* api = NULL
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        api = <DLPackExchangeAPI*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while api != NULL and api.major > DLPACK_MAJOR:
        api = api.previous
    if api == NULL or api.major != DLPACK_MAJOR or api.minor < DLPACK_LEAST_MINOR or api.describe == NULL:
        raise ImportError(
            f"tilelang needs the C interface of DLPack {DLPACK_MAJOR}.{DLPACK_LEAST_MINOR} or a later {DLPACK_MAJOR}.x, "
            f"which torch {torch.__version__} does not offer. It comes with torch 2.10."
        )
    return api


cdef object Tensor = torch.Tensor
cdef DLPackExchangeAPI* torch_api = exchange_api(getattr(Tensor, "__dlpack_c_exchange_api__", None))
