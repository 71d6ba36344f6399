"""The routes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hopline.serve import messages
from hopline.serve.access import Access
from hopline.serve.connection import attend
from hopline.serve.refusals import Close, Refusal
from hopline.serve.service import Service
from hopline.serve.upload import Uploads

_STUDIO = Path(__file__).parent / "studio"
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".flac": "audio/flac",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src 'self' blob:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, **options: Any) -> FastAPI:
    app = FastAPI(openapi_url=None, **options)
    app.add_middleware(Access, settings=service.settings)
    files = {x.name: (x, _TYPES[x.suffix]) for x in _STUDIO.iterdir() if x.suffix in _TYPES}
    uploads = Uploads(service)

    @app.websocket("/v1/stream")
    async def stream(socket: WebSocket) -> None:
        await attend(socket, service)

    @app.websocket("/v1/file")
    async def file(socket: WebSocket) -> None:
        await uploads.attend(socket)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/readyz")
    async def readiness() -> Response:
        is_ready = service.status == "ready"
        return JSONResponse({"ready": is_ready, "status": service.status}, 200 if is_ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/graph")
    async def about() -> dict[str, Any]:
        """What the studio needs to know. It asks every second, to see how the server is."""
        definition, video = service.graph.definition, service.usual_offer("video")
        return {
            "name": definition.path.stem,
            "description": definition.description,
            "status": service.status,
            "kinds": service.kinds,
            "rates": [form.rate for form in service.prepared if not form.size],
            "channels": service.settings.channels,
            "sizes": service.settings.sizes if "video" in service.kinds else [],
            "video_load": video and video.load,  # at the first of those sizes
            "parameters": {kind: service.parameters_of(kind) for kind in service.kinds},
        }

    @app.get("/v1/graph.svg")
    async def drawing(request: Request) -> Response:
        try:
            form, _ = messages.read_query(request.query_params, service.kinds, service.settings)
            batcher = await service.batcher_for(form)
        except Refusal as refusal:
            return Response(
                str(refusal),
                503 if refusal.code == Close.TRY_LATER else 400,
                _HEADERS,
                "text/plain",
            )
        return Response(batcher.offer.drawing, headers=_HEADERS, media_type=_TYPES[".svg"])

    @app.get("/")
    async def page() -> Response:
        return await studio_file("index.html")

    @app.get("/studio/{name}")
    async def studio_file(name: str) -> Response:
        if name not in files:
            return Response(status_code=404)
        return FileResponse(files[name][0], headers=_HEADERS, media_type=files[name][1])

    return app
