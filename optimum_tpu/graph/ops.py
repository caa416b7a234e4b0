"""The graph's operators, and the inputs and settings that each takes."""

from enum import Enum, auto
from types import NoneType
from typing import Any, NamedTuple

from optimum_tpu.graph import settings
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.quantized import Dequantize, QuantizedProduct
from optimum_tpu.graph.state import Stateful


class Op(Enum):
    """Where PyTorch has a function of the same name, the operator means the same."""

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name.lower()

    # Leaves.
    INPUT = auto()  # fed at each call
    WEIGHT = auto()  # a tensor of the checkpoint
    TABLE = auto()  # a constant that differs from device to device
    CONSTANT = auto()
    FULL = auto()
    ARANGE = auto()
    MASK = auto()  # a causal mask, by description. It lasts only until attention has read it.

    # Elementwise, with NumPy's broadcasting and operands of one number format.
    NEG = auto()
    ABS = auto()
    SIGN = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    RSQRT = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    POW = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    BITWISE_NOT = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    BITWISE_RIGHT_SHIFT = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    GT = auto()
    GE = auto()
    CAST = auto()
    WHERE = auto()

    # Shapes.
    RESHAPE = auto()
    EXPAND = auto()
    PERMUTE = auto()
    SLICE = auto()
    CAT = auto()
    OVERWRITE = auto()  # x[: len(rows)] = rows

    # Along one dimension. The first four keep it, with size 1.
    SUM = auto()
    AMAX = auto()
    AMIN = auto()
    ARGMAX = auto()
    CUMSUM = auto()
    TOPK = auto()  # gives the indices alone
    TAKE = auto()  # index_select, with indices of any shape
    GATHER = auto()
    SCATTER = auto()
    PUT = auto()  # x[i, j] = values

    # Products.
    LINEAR = auto()  # x @ weight.T
    MATMUL = auto()
    DEQUANTIZE = auto()  # a matrix, by its parts. It lasts only until its product has taken them over.
    QUANTIZED_LINEAR = auto()  # LINEAR or GROUPED_LINEAR, with those parts
    LOW_RANK = auto()  # (x @ down.T, in each token's own `columns`) @ up.T. It lasts until the graph is sharded.

    # Experts, as the markers of the same names describe.
    DISPATCH = auto()
    GROUPED_LINEAR = auto()
    COMBINE = auto()

    # Between devices.
    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    ALL_TO_ALL = auto()  # [rows, n] to [rows / devices, n * devices]

    # Between tokens.
    MIX = auto()  # a layer as the model has it, over one whole sequence
    MIX_WITH_STATE = auto()  # the same in a step. It has several outputs: the result, and each array of the new state.
    OUTPUT = auto()  # picks one of several outputs


_UNARY = frozenset(
    {Op.NEG, Op.ABS, Op.SIGN, Op.FLOOR, Op.CEIL, Op.ROUND, Op.BITWISE_NOT}
    | {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.RSQRT, Op.SIN, Op.COS, Op.TANH, Op.SIGMOID, Op.ERF}
)
_ARITHMETIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FLOOR_DIVIDE, Op.REMAINDER, Op.POW, Op.MAXIMUM, Op.MINIMUM})
BITWISE = frozenset({Op.BITWISE_NOT, Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR, Op.BITWISE_RIGHT_SHIFT})
COMPARISONS = frozenset({Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE})
POINTWISE = _UNARY | _ARITHMETIC | BITWISE | COMPARISONS
ELEMENTWISE = POINTWISE | {Op.CAST, Op.WHERE}
REDUCTIONS = frozenset({Op.SUM, Op.AMAX, Op.AMIN, Op.ARGMAX})
PRODUCTS = frozenset({Op.LINEAR, Op.GROUPED_LINEAR, Op.QUANTIZED_LINEAR})  # of rows with a matrix
EXPERTS = frozenset({Op.DISPATCH, Op.GROUPED_LINEAR, Op.COMBINE})
COLLECTIVES = frozenset({Op.ALL_REDUCE, Op.ALL_GATHER, Op.ALL_TO_ALL})
SEVERAL_OUTPUTS = frozenset({Op.MIX_WITH_STATE})


class Signature(NamedTuple):
    inputs: tuple[str, ...] | None  # their names, or None if the settings have them as `input_names`
    settings: type = NoneType
    variadic: bool = False  # any number of inputs may follow the named ones


SIGNATURES = {
    Op.INPUT: Signature((), settings.Input),
    Op.WEIGHT: Signature((), settings.Weight),
    Op.TABLE: Signature((), settings.DeviceTable),
    Op.CONSTANT: Signature((), settings.Constant),
    Op.FULL: Signature((), settings.Full),
    Op.ARANGE: Signature(()),
    Op.MASK: Signature((), settings.Mask),
    **dict.fromkeys(_UNARY, Signature(("x",))),
    **dict.fromkeys(POINTWISE - _UNARY, Signature(("x", "y"))),
    Op.CAST: Signature(("x",)),
    Op.WHERE: Signature(("condition", "x", "y")),
    Op.RESHAPE: Signature(("x",)),
    Op.EXPAND: Signature(("x",)),
    Op.PERMUTE: Signature(("x",), settings.Permutation),
    Op.SLICE: Signature(("x",), settings.Slice),
    Op.CAT: Signature(("x",), settings.Along, variadic=True),
    Op.OVERWRITE: Signature(("x", "rows")),
    **dict.fromkeys(REDUCTIONS, Signature(("x",), settings.Along)),
    Op.CUMSUM: Signature(("x",), settings.Along),
    Op.TOPK: Signature(("x",), settings.Along),
    Op.TAKE: Signature(("x", "index"), settings.Along),
    Op.GATHER: Signature(("x", "index"), settings.Along),
    Op.SCATTER: Signature(("x", "index", "source"), settings.Along),
    Op.PUT: Signature(("x", "values", "index"), variadic=True),
    Op.LINEAR: Signature(("x", "weight")),
    Op.MATMUL: Signature(("x", "y")),
    Op.DEQUANTIZE: Signature(None, Dequantize),
    Op.QUANTIZED_LINEAR: Signature(None, QuantizedProduct),
    Op.LOW_RANK: Signature(("x", "down", "up", "columns")),
    Op.DISPATCH: Signature(("x", "ids"), settings.Experts),
    Op.GROUPED_LINEAR: Signature(("x", "weight", "ids"), settings.Experts),
    Op.COMBINE: Signature(("x", "gates", "ids"), settings.Experts),
    Op.ALL_REDUCE: Signature(("x",)),
    Op.ALL_GATHER: Signature(("x",), settings.Along),
    Op.ALL_TO_ALL: Signature(("x",)),
    Op.MIX: Signature(None, MixingLayer),
    Op.MIX_WITH_STATE: Signature(None, Stateful),
    Op.OUTPUT: Signature(("x",), settings.Output),
}
