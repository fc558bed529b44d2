"""Decides whether this engine acts as the prefill or the decode instance for a request."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_STORED = "kvconnector_tokens"


@dataclass(frozen=True)
class Role:
    """This engine's part in disaggregated prefill and decode.

    `name` is KVC_ROLE, which applies to all requests. A proxy may instead mark single requests in `kv_transfer_params`.
    Those marks are not read under MultiConnector, where they are meant for a connector that sends KV directly.
    """

    name: str
    reads_marks: bool

    def hands_over(self, request: Any) -> bool:
        """Return whether the request's first token must wait until a decode instance can read its prompt's KV."""
        return self.name == "prefill" or bool(self._marks(request).get("do_remote_decode"))

    def decodes(self, request: Any) -> bool:
        """Return whether another instance computes this request's prompt."""
        return self.name == "decode" or bool(self._marks(request).get("do_remote_prefill"))

    def awaits_prefill(self, request: Any) -> bool:
        """Return whether a prefill instance may still be saving this request's prompt.

        If the request carries the marks from the prefill instance's response, that instance has finished saving.
        """
        return self.decodes(request) and not request.num_preemptions and _STORED not in self._marks(request)

    def response_marks(self, request: Any, stored: int) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` for a finished request's response, which go on to the decode instance."""
        if self.reads_marks and self.hands_over(request):
            return {"do_remote_prefill": True, "do_remote_decode": False, _STORED: stored}
        return None

    @staticmethod
    def correct(marks: dict[str, Any], stored: int) -> None:
        """Lower the count in a response's `marks`. vLLM asks for them before it passes on the same step's reports."""
        marks[_STORED] = min(marks[_STORED], stored)

    def _marks(self, request: Any) -> dict[str, Any]:
        marks = request.kv_transfer_params
        return marks if self.reads_marks and isinstance(marks, dict) else {}
