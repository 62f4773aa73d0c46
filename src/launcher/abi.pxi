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
    ctypedef int (*GetContextFunction)(void**) noexcept
    ctypedef int (*SetContextFunction)(void*) noexcept

cdef enum:
    CUDA_DEVICE = 2

cdef DLPackExchangeAPI* torch_api = <DLPackExchangeAPI*>PyCapsule_GetPointer(
    torch.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
)
cdef object Tensor = torch.Tensor
