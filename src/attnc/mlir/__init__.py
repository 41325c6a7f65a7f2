"""Read attention ops from MLIR text.

    text -> lexer -> structure -> iree_ops | torch_ops -> assemble -> Description

Custom syntax has no grammar, so most ops are only delimited. Attention ops are parsed in full,
and `follow` traces their operands back through a short list of others.
"""
