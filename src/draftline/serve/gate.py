"""What a request must pass before it is read: the key, if there is one, and a limit on its size."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class Gate:
    def __init__(self, app: ASGIApp, key: str | None, max_bytes: int) -> None:
        self.app, self.key, self.max_bytes = app, key, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] != "/health"  # which vLLM leaves open too
        if is_guarded and (refusal := self._refusal(Headers(scope=scope))):
            await JSONResponse({"detail": refusal[1]}, refusal[0])(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, headers: Headers) -> tuple[int, str] | None:
        if self.key and not hmac.compare_digest(
            headers.get("authorization", "").encode(), f"Bearer {self.key}".encode()
        ):
            return 401, "This server needs its VLLM_API_KEY, as a bearer token."
        if "transfer-encoding" in headers:
            return 411, "Send a Content-Length."
        if (size := int(headers.get("content-length", 0))) > self.max_bytes:
            return 413, f"The request has {size:,} bytes, and data.max_tokens allows {self.max_bytes:,}."
        return None
