"""uvicorn's fast HTTP parser takes headers of any size, before any token is checked."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10
_BODY = b'{"detail":"a request\'s address and headers have at most %d bytes"}' % MAX_HEADER_BYTES
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_BODY), _BODY)
)


class LimitedHeaders(HttpToolsProtocol):
    _room: int | None = MAX_HEADER_BYTES
    """How many more bytes this request's headers may have. None once they have ended."""

    def data_received(self, data: bytes) -> None:
        while data and self._room is not None and not self.transport.is_closing():
            if self._room == 0:
                self.transport.write(_REFUSAL)
                self.transport.close()
                return
            head, data = data[: self._room], data[self._room :]
            self._room -= len(head)
            super().data_received(head)
        if data and not self.transport.is_closing():
            super().data_received(data)

    def on_headers_complete(self) -> None:
        self._room = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._room = MAX_HEADER_BYTES
        super().on_message_complete()
