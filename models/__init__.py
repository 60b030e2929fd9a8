"""The networks: blocks, heads, the layer graph, fusion and checkpoints."""

if __name__ == "models":
    from repyolo.utils.system.aliases import alias_package

    alias_package("models")
