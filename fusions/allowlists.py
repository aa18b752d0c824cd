"""Which providers' nodes each pass may touch. Every pass needs a line here.

CUDA, DML and ACL appear only where ONNX Runtime's own optimizer allows them the same fusion. A
fusion that measures slower on a provider leaves that provider's entry.
"""

from fusions.providers.names import ACL, CPU, CUDA, DML, JS, WEBGPU

ANY = None

LEVEL_1: dict[str, set[str] | None] = {
    "FunctionInlining": ANY,
    "ConstantLifting": ANY,
    "DeadCodeElimination": ANY,
    "WeightDeduplication": ANY,
    "IdentityElimination": ANY,
    "ConstantFolding": ANY,
    "CommonSubexpressionElimination": ANY,
    "NoOpElimination": ANY,
    "ShapeSimplification": ANY,
    "CastChainElimination": ANY,
    "ViewMerging": ANY,
    "ViewHoisting": ANY,
    "SliceMerging": ANY,
    "NormFolding": ANY,
    "ConstantIfInlining": ANY,
    "GeluFusion": ANY,
    "FastGeluFusion": ANY,
    "LayerNormFusion": ANY,
    "RmsNormFusion": ANY,
    "ConvFolding": ANY,
    "MatMulScaleFolding": ANY,
    "SliceHoisting": ANY,
}

LEVEL_2: dict[str, set[str] | None] = {
    "NanGuardRemoval": {CPU, WEBGPU, JS},
    "StandardAttentionLowering": {WEBGPU, JS},
    "StandardRotaryLowering": {WEBGPU, JS},
    "ForeignFusionLowering": {WEBGPU, JS},
    "IndexTabulation": {WEBGPU, JS},
    "GridIndexingRemoval": {CPU, WEBGPU, JS},
    "CastHoisting": {WEBGPU, JS},
    "EinsumLowering": {CPU, WEBGPU, JS},
    "GemmTransposeFolding": {WEBGPU},
    "GemmUnwrapping": {WEBGPU},
    "OpsetLowering": {WEBGPU, JS},
    "FallbackLowering": {WEBGPU, JS},
    "GeluFusion": {CPU, ACL, CUDA, DML, WEBGPU},
    "FastGeluFusion": {CPU, CUDA, DML, WEBGPU, JS},
    "QuickGeluFusion": {CPU, ACL, CUDA, DML, WEBGPU, JS},
    "LayerNormFusion": {CPU, ACL, CUDA, DML, WEBGPU, JS},
    "RmsNormFusion": {CPU, CUDA, WEBGPU, JS},
    "RotaryEmbeddingFusion": {CPU, WEBGPU, JS},
    "AttentionFusion": {CPU, WEBGPU, JS},
    "MatMulScaleFolding": {CPU, WEBGPU, JS},
    "AttentionLowering": ANY,
    "DecodeBranching": {WEBGPU},
    "OneTokenAttention": {WEBGPU},
    "RowFlattening": {WEBGPU, JS},
    "BiasGeluFusion": {CPU, ACL, CUDA, DML, WEBGPU},
    "BiasFastGeluFusion": {CPU, CUDA, DML, WEBGPU, JS},
    "SkipLayerNormFusion": {CPU, ACL, CUDA, DML, WEBGPU, JS},
    "SkipRmsNormFusion": {CPU, WEBGPU, JS},
    "AttentionBiasFusion": {WEBGPU},
    "GroupNormFusion": {WEBGPU, JS},
    "SplitGeluFusion": {WEBGPU},
    "ChannelOrderFolding": {CPU, WEBGPU, JS},
    "ProjectionPacking": {WEBGPU, JS},
    "PackedAttentionFusion": {CPU},
    "BiasAddFusion": {WEBGPU},
    "Repair": {WEBGPU, JS},
    "UploadGathering": {WEBGPU, JS},
    "CapturedOutputCopying": {WEBGPU, JS},
}

LOSSY: dict[str, set[str] | None] = {
    "Int8Restating": ANY,
    "Float16Conversion": ANY,
    "WeightQuantization": {CPU, CUDA, DML, WEBGPU, JS},
}
"""These run only for `--dtype`. Their entries name targets."""
