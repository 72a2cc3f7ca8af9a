"""The ASGI app and the server that runs it."""
