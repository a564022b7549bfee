"""Integer arithmetic on sizes, shared by the planner and by the code whose memory it predicts."""

ROW_ALIGNMENT = 64  # elements; rows that start on a cache line suit both TMA and cuBLAS
SCALE_BLOCK = 256  # the columns of a row of packed sums that share a unit

# The kernels count tokens and classes in 32 bits, and may step a tile past the last. Their
# offsets are 64 bits wide, so nothing but memory limits the product of two sizes.
MAX_TOKENS = MAX_CLASSES = 2**30
MAX_HIDDEN_SIZE = 2**20
MAX_RANKS = 2**12


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def pitch(columns: int) -> int:
    """The distance between the rows of a matrix that the library allocates for itself."""
    return round_up(columns, ROW_ALIGNMENT)


def spans(start: int, stop: int, step: int) -> list[slice]:
    """`start:stop` in pieces of `step`, of which only the last may be shorter."""
    step = max(step, 1)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
