"""Families of operators that analyses and passes treat alike."""

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
"""They change the shape and leave the order of elements."""

VIEWS = (*RESHAPES, "Transpose")

SELECTIONS = (*VIEWS, "Identity", "Expand", "Tile", "Slice", "Gather", "Split")
"""Each element of a result is some element of the first input."""

LOOKUPS = ("Gather", "com.microsoft.GatherBlockQuantized")
"""Their second input holds indices into their first."""

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")

COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal"})

BROADCASTS = (
    *COMPARISONS,
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean"),
    *("And", "Or", "Xor", "Where", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)

UNARY = (
    *("Cast", "Identity", "Neg", "Abs", "Not", "Sign", "Floor", "Ceil", "Round", "IsNaN", "IsInf"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sigmoid", "Relu", "Gelu"),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "BitwiseNot"),
    *("Elu", "Selu", "Celu", "LeakyRelu", "ThresholdedRelu", "Softplus", "Softsign", "Shrink"),
    *("HardSigmoid", "HardSwish", "Mish", "Swish"),
)

ELEMENTWISE = (*UNARY, *BROADCASTS)

REDUCTIONS = tuple(
    f"Reduce{name}"
    for name in (
        "Sum",
        "Mean",
        "Max",
        "Min",
        "Prod",
        "L1",
        "L2",
        "SumSquare",
        "LogSum",
        "LogSumExp",
    )
)

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "Dropout"}
    | {f"Random{law}{like}" for law in ("Normal", "Uniform") for like in ("", "Like")}
)

QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})

NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")

SKIP_NORMS = tuple(f"com.microsoft.Skip{name}LayerNormalization" for name in ("", "Simplified"))
GELUS = tuple(f"com.microsoft.{name}Gelu" for name in ("", "Bias", "Fast", "Quick"))
MHA, GQA = (f"com.microsoft.{name}Attention" for name in ("MultiHead", "GroupQuery"))

SIZED_BY_SHAPES = frozenset(
    {*RESHAPES, "Expand", "Tile", "Slice", "Split", "Pad", "Concat", "Resize", "Upsample"}
    | {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"}
)
"""Their results' shapes do not depend on what the first input holds."""

OWN_DOMAIN = "fusions"
ATTENTION = f"{OWN_DOMAIN}.Attention"
"""What attention is between being recognized and getting its kernel. It never reaches a file."""
