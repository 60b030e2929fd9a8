"""Time and memory to index a generated dataset, by default of COCO's size, as YOLO text and as COCO JSON."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import simplejpeg

from benchmarks.harness import in_process
from repyolo.utils.datasets import load_dataset
from repyolo.utils.datasets.cache import CLOCK_TICK_NS
from repyolo.utils.system.console import table

BOXES_PER_IMAGE = 860_000 / 118_000
SIZE = 64  # only headers are read, so the size does not matter


def _jpeg(random: np.random.Generator) -> bytes:
    """Each is different, since copies of one image would be read once."""
    blocks = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
    return bytes(simplejpeg.encode_jpeg(blocks.repeat(SIZE // 8, 0).repeat(SIZE // 8, 1)))


def generate(root: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    images, annotations = [], []
    for number, boxes in enumerate(random.poisson(BOXES_PER_IMAGE, count)):
        rows = list(
            zip(
                random.integers(80, size=boxes).tolist(),
                random.uniform(0.2, 0.4, (boxes, 4)).round(6).tolist(),
                strict=True,
            )
        )
        (root / "images" / f"{number:012}.jpg").write_bytes(_jpeg(random))
        (root / "labels" / f"{number:012}.txt").write_text(
            "".join(f"{c} {x} {y} {w} {h}\n" for c, (x, y, w, h) in rows)
        )
        images.append({"id": number, "file_name": f"{number:012}.jpg", "width": SIZE, "height": SIZE})
        annotations += [
            {"image_id": number, "category_id": c, "bbox": [round(SIZE * v, 2) for v in box]} for c, box in rows
        ]
    categories = [{"id": index, "name": str(index)} for index in range(80)]
    (root / "all.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    (root / "yolo.yaml").write_text("val: images\nnc: 80\n")
    (root / "coco.yaml").write_text("val: all.json\n")


def measure(data: str) -> list[str]:
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    split = load_dataset(data, ["val"]).splits["val"]
    seconds, grown = time.perf_counter() - started, psutil.Process().memory_info().rss - before
    records = sum(
        array.nbytes for array in (split.files.packed, split.image_ids.packed, split.sizes, split.counts, split.boxes)
    )
    return [f"{len(split):,}", f"{len(split.boxes):,}", f"{seconds:.2f}", f"{records / 1e6:.0f}", f"{grown / 1e6:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[11_800, 118_000])
    rows = [["", "images", "boxes", "seconds", "records, MB", "process grew, MB"]]
    for count in parser.parse_args().images:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, "dataset")
            root.mkdir()
            generate(root, count)
            time.sleep(CLOCK_TICK_NS / 1e9)  # files that have only just changed are not cached
            os.environ["REPYOLO_CACHE"] = scratch
            for form in ("yolo", "coco"):
                for visit in ("first", "again"):
                    rows.append(
                        [
                            f"{form}, {visit}",
                            *in_process("indexing:measure", None, Path(scratch), data=root / f"{form}.yaml"),
                        ]
                    )
    print(table(rows))


if __name__ == "__main__":
    main()
