"""Boxes, images, losses, metrics, drawing and datasets. Nothing here knows of models or jobs."""

if __name__ == "utils":
    from repyolo.utils.system.aliases import alias_package

    alias_package("utils")
