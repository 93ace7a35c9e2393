"""Run a stretch in ONNX Runtime."""

import threading
from collections.abc import Sequence
from typing import Any

from nltsp.errors import InputError
from nltsp.runtime.onnx_runtime import LEFT_DATA, options_for, runtime, session_of
from tuner.artifacts.cpu.weights import StoredWeights


class OnnxStretch:
    """A stretch that ONNX Runtime runs, from the `files` of its model and its weights.

    It takes the values with these `names`. Its session is `opened` on the first call at the latest.
    Unless it runs `alone`, its threads stop spinning on return, so that our kernels get the cores.
    """

    def __init__(
        self, names: Sequence[str], files: Sequence[StoredWeights], threads: int, alone: bool
    ) -> None:
        self._names, self._files, self._threads, self._alone = names, files, threads, alone
        self._session: Any = None
        self._lock = threading.Lock()
        runtime()  # A missing onnxruntime should fail the load, and not a later call.

    def opened(self) -> Any:
        with self._lock:
            if self._session is None:
                for file in self._files:
                    file.check()
                self._session = self._open()
        return self._session

    def _open(self) -> Any:
        (model, data), options = (each.array for each in self._files), options_for(self._threads)
        options.add_session_config_entry("session.force_spinning_stop", str(int(not self._alone)))
        if data.size:
            options.add_external_initializers_from_files_in_memory([LEFT_DATA], [data], [data.size])
        try:
            return session_of(model.tobytes(), options)
        except Exception as error:  # Its errors have no common base.
            raise InputError(
                f"ONNX Runtime cannot open a part of this network: {error!s:.400}\n"
                "Run pip install --upgrade onnxruntime."
            ) from error

    def __call__(self, *values: Any) -> Sequence[Any]:
        session = self._session or self.opened()
        try:
            return session.run(None, dict(zip(self._names, values, strict=True)))  # type: ignore[no-any-return]
        except Exception as error:  # Its errors have no common base.
            raise InputError(
                f"the part that ONNX Runtime runs refuses these inputs: {error!s:.500}"
            ) from error
