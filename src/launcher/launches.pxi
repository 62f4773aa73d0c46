# One launch of a plan: its grid, attributes and TMA descriptors.


@cython.final
cdef class TensorMap:
    """A TMA descriptor. It is encoded again only when its tensor changes."""

    cdef Parameter parameter
    cdef list sizes
    cdef int rank, type, swizzle, element_bytes
    cdef uint32_t box[5]
    cdef uint32_t steps[5]
    cdef int lower[3]
    cdef int upper[3]
    cdef uint64_t key[10]
    cdef bint is_encoded, is_im2col
    cdef char storage[192]
    cdef void* encoded

    def __init__(self, dict entry, list parameters):
        self.parameter, self.rank = parameters[entry["parameter"]], len(entry["shape"])
        self.sizes = [Formula(formula) for formula in entry["shape"] + entry["strides"]]
        self.type, self.swizzle = TENSOR_MAP_TYPES[entry["dtype"]], TENSOR_MAP_SWIZZLES.index(entry["swizzle"])
        self.is_im2col, self.element_bytes = "im2col" in entry, getattr(torch, entry["dtype"]).itemsize
        for dim, size in enumerate(entry["box"]):
            self.box[dim] = size
        for dim in range(self.rank):
            self.steps[dim] = entry["im2col"]["steps"][dim] if self.is_im2col else 1
        for dim in range(self.rank - 2 if self.is_im2col else 0):
            self.lower[dim], self.upper[dim] = entry["im2col"]["lower"][dim], entry["im2col"]["upper"][dim]
        self.encoded = <void*>((<uint64_t>&self.storage[0] + 63) & ~<uint64_t>63)

    cdef bint encode(self, EncodeFunction encode, EncodeIm2colFunction encode_im2col, bint mends, int64_t* slots) except -1:
        cdef uint64_t key[10]
        cdef int i
        key[0] = slots[self.parameter.slot]
        for i in range(2 * self.rank - 1):
            key[1 + i] = (<Formula>self.sizes[i]).value(slots)
        if not self.is_encoded or memcmp(key, self.key, 16 * self.rank):
            memcpy(self.key, key, 16 * self.rank)
            if self.is_im2col:
                self.is_encoded = not encode_im2col(self.encoded, self.type, self.rank, <void*>key[0], key + 1,
                                                    key + 1 + self.rank, self.lower, self.upper, self.box[0],
                                                    self.box[1], self.steps, 0, self.swizzle, 2, 0)
            else:
                self.is_encoded = not encode(self.encoded, self.type, self.rank, <void*>key[0], key + 1,
                                             key + 1 + self.rank, self.box, self.steps, 0, self.swizzle, 2, 0)
            if mends and self.span() < 128 * 1024:
                (<uint64_t*>self.encoded)[1] &= ~(<uint64_t>1 << 21)
        return self.is_encoded

    cdef uint64_t span(self) noexcept:
        """The bytes from the tensor's first to its last."""
        cdef uint64_t total = self.key[1] * self.element_bytes
        cdef int dim
        for dim in range(1, self.rank):
            total += (self.key[1 + dim] - 1) * self.key[self.rank + dim]
        return total


@cython.final
cdef class Launch:
    cdef str name
    cdef Formula condition
    cdef list grid, arguments, constants
    cdef LaunchConfig config
    cdef LaunchAttribute attributes[2]
    cdef bint is_persistent
    cdef int64_t cluster[3]

    def __init__(self, dict entry, list parameters):
        self.name, self.condition, self.constants = entry["name"], Formula(entry["condition"]), entry["constants"]
        self.grid = [Formula(extent) for extent in entry["grid"]]
        self.arguments = [TensorMap(item, parameters) if isinstance(item, dict) else item for item in entry["arguments"]]
        self.is_persistent, self.config.shared_bytes = entry["persistent"], entry["shared_bytes"]
        for axis in range(3):
            self.cluster[axis] = entry["cluster"][axis]
            self.config.block[axis] = 1 if axis else entry["threads"]
        self.config.attributes = self.attributes
        for key, number in (("dependent", ATTRIBUTE_DEPENDENT_LAUNCH), ("cooperative", ATTRIBUTE_COOPERATIVE)):
            if entry[key]:
                self.attributes[self.config.attribute_count].id = number
                self.attributes[self.config.attribute_count].value[0] = 1
                self.config.attribute_count += 1

    cdef inline int put_constants(self, int64_t* slots) except -1:
        for slot, value in self.constants:
            slots[<int>slot] = value
        return 0

    cdef bint configure(self, LaunchConfig* config, int64_t* slots, int64_t resident) except -1:
        """Fill in the grid, and say whether there is anything to launch."""
        cdef int axis
        cdef int64_t extent
        config[0] = self.config
        self.put_constants(slots)
        if not self.condition.value(slots):
            return False
        for axis in range(3):
            extent = (<Formula>self.grid[axis]).value(slots)
            if extent <= 0:
                return False
            if extent > (65535 if axis else 0x7FFFFFFF) or extent % self.cluster[axis]:
                raise ArgumentError(f"With these arguments, `{self.name}` cannot have {extent} blocks along axis {axis}")
            config.grid[axis] = min(extent, resident) if self.is_persistent else extent
        return True
