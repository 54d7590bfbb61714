"""A receiver to try the sender on: it tells each event to come back in two seconds, once."""

import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

WAIT = 2
first_seen: dict[str, float] = {}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        key = self.headers["Idempotency-Key"]
        if key in first_seen:
            print(f"took {key!r} after {time.monotonic() - first_seen[key]:.2f} s", flush=True)
            self.send_response(204)
        else:
            first_seen[key] = time.monotonic()
            self.send_response(429)
            self.send_header("Retry-After", str(WAIT))
        self.end_headers()


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8099
    HTTPServer(("127.0.0.1", port), Receiver).serve_forever()
