"""The maths functions that Ascend has, and the PTODSL that computes each on a register."""

_COMPOSED = "exp2 exp10 log2 log10 log1p rsqrt sigmoid tanh erf floor ceil trunc nearbyint copysign nanmax nanmin"
VECTOR_FUNCTIONS = {
    "abs": "pto.vabs",
    "neg": "pto.vneg",
    "exp": "pto.vexp",
    "log": "pto.vln",
    "sqrt": "pto.vsqrt",
    **{name: f"vmath.{name}" for name in _COMPOSED.split()},
}
VECTOR_ONLY = frozenset(VECTOR_FUNCTIONS) - {"abs", "neg", "nanmax", "nanmin"}
"""The scalar unit cannot compute these."""
