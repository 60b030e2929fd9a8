"""OpenVINO's IR, on the CPU."""

import queue
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repyolo.formats.metadata import KEY, Metadata
from repyolo.formats.runtimes.base import Array, ExportRuntime, refuse_gpu
from repyolo.utils.system.errors import need
from repyolo.utils.system.machine import thread_count

openvino = need("openvino", "openvino")

# One for the life of the process. The CPU plugin installs a signal stack, and when the last Core goes it frees that
# stack but leaves it installed, so that the next signal, even Ctrl-C, is a segmentation fault.
CORE = openvino.Core()

PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class OpenVinoRuntime(ExportRuntime):
    """One image runs on all cores. Several run side by side, each on its own, which gets more done."""

    def __init__(self, path: Path, device: str, precision: str) -> None:
        refuse_gpu(path, device)
        model = CORE.read_model(path / "model.xml")
        self.metadata = Metadata.from_json(model.has_rt_info(KEY) and model.get_rt_info(KEY).astype(str), path)
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": thread_count(), "ENABLE_CPU_PINNING": False}
        if precision != "auto":
            settings["INFERENCE_PRECISION_HINT"] = PRECISIONS[precision]
        self._model, self._settings = model, settings
        self._compiled: dict[str, Any] = {}
        self._compiling = threading.Lock()
        self._idle: dict[str, queue.SimpleQueue[Any]] = {
            "LATENCY": queue.SimpleQueue(),
            "THROUGHPUT": queue.SimpleQueue(),
        }
        chosen = self._compiled_for("LATENCY").get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.precision = next((name for name, own in PRECISIONS.items() if own == chosen), chosen)
        self.precision = "int8" if self.metadata.precision == "int8" else self.precision

    def _compiled_for(self, hint: str) -> Any:
        with self._compiling:
            if hint not in self._compiled:
                self._compiled[hint] = CORE.compile_model(
                    self._model, "CPU", self._settings | {"PERFORMANCE_HINT": hint}
                )
            return self._compiled[hint]

    def _borrow(self, hint: str) -> Any:
        """A request owns its input and output, so each call in progress has its own."""
        try:
            return self._idle[hint].get_nowait()
        except queue.Empty:
            return self._compiled_for(hint).create_infer_request()

    def batch_size(self, limit: tuple[int, int]) -> int:
        return (self.metadata.batch_size or 1) * min(2 * thread_count(), 32)

    def images_per_run(self, count: int) -> int:
        return self.metadata.batch_size or 1

    def run(self, batch: Array) -> Sequence[Any]:
        request = self._borrow("LATENCY")
        outputs = list(request.infer([batch], share_inputs=True).to_tuple())
        self._idle["LATENCY"].put(request)
        return outputs

    def run_all(self, batches: list[Array]) -> list[Sequence[Any]]:
        if len(batches) == 1:
            return super().run_all(batches)
        results, running = list[Sequence[Any]](), deque[Any]()
        for position, batch in enumerate(batches, 1):
            running.append(self._borrow("THROUGHPUT"))
            running[-1].start_async([batch], share_inputs=True)
            while len(running) > (2 * thread_count() if position < len(batches) else 0):
                request = running.popleft()
                request.wait()
                results.append([output.data.copy() for output in request.output_tensors])
                self._idle["THROUGHPUT"].put(request)
        return results


RUNTIME = OpenVinoRuntime
