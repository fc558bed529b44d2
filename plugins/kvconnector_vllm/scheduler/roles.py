"""Role: whether a request's KV is handed from a prefill instance to a decode instance, and which end this is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_STORED = "kvconnector_tokens"


@dataclass(frozen=True)
class Role:
    """`name` is KVC_ROLE, for all requests. A proxy may instead mark single ones in `kv_transfer_params`.

    Those marks are not read under MultiConnector, where they are meant for a connector that sends KV directly.
    """

    name: str
    reads_marks: bool

    def hands_over(self, request: Any) -> bool:
        """Say whether the request's first token has to wait until its prompt's KV can be read."""
        return self.name == "prefill" or bool(self._marks(request).get("do_remote_decode"))

    def is_on_its_way(self, request: Any) -> bool:
        """Say whether a prefill instance may still be storing the prompt. With its receipt, it has done all it will."""
        marks = self._marks(request)
        is_decoding = self.name == "decode" or bool(marks.get("do_remote_prefill"))
        return is_decoding and not request.num_preemptions and _STORED not in marks

    def receipt(self, request: Any, stored: int) -> dict[str, Any] | None:
        """Return the marks that a finished request's response carries to the decode instance."""
        if self.reads_marks and self.hands_over(request):
            return {"do_remote_prefill": True, "do_remote_decode": False, _STORED: stored}
        return None

    def _marks(self, request: Any) -> dict[str, Any]:
        marks = request.kv_transfer_params
        return marks if self.reads_marks and isinstance(marks, dict) else {}
